"""Trains a small classifier of three noisy spirals, and saves the checkpoints in `examples/run/`."""

from pathlib import Path

import torch
from torch import nn

STEPS, SAVE_EVERY, EMA_DECAY = 4000, 250, 0.995


def make_model(width=40):
    return nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3))


def spirals(count, generator=None):
    labels = torch.randint(3, (count,), generator=generator)
    radius = torch.rand(count, generator=generator)
    angle = 7 * radius + labels * 2 * torch.pi / 3 + 0.4 * torch.randn(count, generator=generator)
    return 3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), labels


@torch.no_grad()
def validation_loss(model):
    points, labels = spirals(20_000, torch.Generator().manual_seed(1))
    return nn.functional.cross_entropy(model(points), labels).item()


def main():
    torch.manual_seed(0)
    model = make_model()
    ema = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    folder = Path(__file__).parent / "run"
    folder.mkdir(exist_ok=True)
    for step in range(1, STEPS + 1):
        points, labels = spirals(32)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(points), labels).backward()
        optimizer.step()
        for name, tensor in model.state_dict().items():
            ema[name].lerp_(tensor, 1 - EMA_DECAY)
        if step % SAVE_EVERY == 0:
            state = {"model": model.state_dict(), "ema": ema, "optimizer": optimizer.state_dict()}
            torch.save(state | {"step": step, "val_loss": validation_loss(model)}, folder / f"step_{step}.pt")


if __name__ == "__main__":
    main()
