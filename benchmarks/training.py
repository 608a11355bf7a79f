"""What the recorder adds to a real training loop on a GPU. `benchmarks/gpu.py` runs it.

A transformer of GPT-2's size trains on random tokens, with autocast and fused AdamW. One whole interval of the default
recorder, with its save and its write, is timed between two stretches without it.
"""

import time
import warnings
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn

import emacli

VOCABULARY, WIDTH, LAYERS, BATCH = 50304, 768, 12, (8, 1024)
SAVE_EVERY, PLAIN_STEPS = 1000, 250


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.words.weight, std=0.02)
        settings = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        layers = (nn.TransformerEncoderLayer(WIDTH, WIDTH // 64, 4 * WIDTH, **settings) for _ in range(LAYERS))
        self.layers = nn.Sequential(*layers, nn.LayerNorm(WIDTH))

    def forward(self, tokens):
        logits = self.layers(self.words(tokens)) @ self.words.weight.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


@contextmanager
def counting_waits(waits):
    """torch warns of the waits that it knows of, which leaves those for an event that is still to come."""
    synchronize = torch.cuda.Event.synchronize

    def for_event(event):
        waits.extend([] if event.query() else [event])
        synchronize(event)

    with warnings.catch_warnings(record=True) as caught, mock.patch.object(torch.cuda.Event, "synchronize", for_event):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        yield
        torch.cuda.set_sync_debug_mode("default")
    waits += [warning for warning in caught if "called a synchronizing" in str(warning.message)]


def table(device, folder):
    model = LanguageModel().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def train(steps, after_step=lambda step: None):
        """Seconds per step."""
        torch.cuda.synchronize()
        started = time.perf_counter()
        for step in steps:
            with torch.autocast(device, torch.bfloat16):
                loss = model(torch.randint(VOCABULARY, BATCH, device=device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            after_step(step)
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / len(steps)

    # The start and a first save are not timed. The second save comes early in the timed steps, so its write does too.
    first, waits = SAVE_EVERY - SAVE_EVERY // 10, []
    with emacli.Recorder(model, folder / "snapshots", SAVE_EVERY) as recorder:
        train(range(first - SAVE_EVERY // 10, first), recorder.update)
        recorder.save()
        recorder.flush()
        before = train(range(PLAIN_STEPS))
        recorded = train(range(first, first + SAVE_EVERY), recorder.update)
        recorder.flush()
        after = train(range(PLAIN_STEPS))
        unsaved = range(first + SAVE_EVERY, 2 * SAVE_EVERY)
        with counting_waits(waits):
            train(unsaved, recorder.update)
    assert not recorder.problems
    added = 2 * recorded / (before + after) - 1
    print("| Plain step, before and after | With it | Added | Waits on unsaved steps |\n" + "|---" * 4 + "|")
    times = f"{before * 1e3:.2f} ms, {after * 1e3:.2f} ms | {recorded * 1e3:.2f} ms"
    print(f"| {times} | {added:.2%} | {len(waits)} in {len(unsaved)} |", flush=True)
