"""Fine-tunes distilgpt2 on Python's language reference, and tunes an average by validation loss.

`python examples/finetune_gpt2.py` needs transformers, 4 GB of disk, and about ten minutes on a CPU.
"""

import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import emacli

NAME, STEPS, SAVE_EVERY, LENGTH = "distilbert/distilgpt2", 120, 12, 64


def windows():
    """Training, validation and test text. Topics repeat each other, so each paragraph is taken once."""
    paragraphs = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)("\n".join(paragraphs), verbose=False).input_ids)
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    rows = rows[torch.randperm(len(rows))]
    return rows[64:], rows[:32], rows[32:64]


@torch.no_grad()
def loss(model, rows):
    model.eval()
    return torch.stack([model(batch, labels=batch).loss for batch in rows.split(8)]).mean().item()


def main():
    torch.manual_seed(0)
    training, validation, test = windows()
    model = AutoModelForCausalLM.from_pretrained(NAME).train()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4)
    with tempfile.TemporaryDirectory() as folder:
        for step, batch in enumerate(training[: 4 * STEPS].split(4), 1):
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            if step % SAVE_EVERY == 0:
                model.save_pretrained(f"{folder}/checkpoint-{step}")
        before = loss(model, test)

        run = emacli.load(folder)
        result = emacli.tune(
            run, f"{folder}/best", lambda own: loss(own, validation), model=model, sigma_rel="auto", minimize=True
        )
    print(f"validation loss: {result.baseline.score:.4f} to {result.best.score:.4f}, with {result.best.name}")
    print(f"test loss: {before:.4f} to {loss(model, test):.4f}")


if __name__ == "__main__":
    main()
