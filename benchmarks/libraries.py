"""The accuracy benchmark's rows for real EMA classes, and for BatchNorm. Needs diffusers, ema-pytorch and timm."""

import argparse
import copy
import importlib.util
import re
import runpy
import statistics
from pathlib import Path

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.training_utils import EMAModel
from ema_pytorch import EMA, PostHocEMA
from torch import nn

import emacli
from emacli.profiles.schedules import gamma_for

# Importing the timm package needs torchvision, and this one module does not.
ModelEmaV3 = runpy.run_path(Path(importlib.util.find_spec("timm").origin).parent / "utils/model_ema.py")["ModelEmaV3"]

STEPS, SAVE_POINTS = 4096, (8, 16)
GAP = STEPS // max(SAVE_POINTS)
DECAYS, WIDTHS, STORED_WIDTHS = (0.998, 0.9985, 0.9993, 0.9995), (0.1, 0.15, 0.2), (0.05, 0.28)
TRACKED = 50_000  # about so many values, evenly spread, have their true averages tracked
KNOWN_TARGET, MEASURED_TARGET = 0.05, 3
CONV_STEPS, CONV_GAP, CONV_STORED, CONV_DECAYS = 2000, 125, 0.99, (0.995, 0.998)


def flat(tensors):
    tensors = list(tensors)
    stride = sum(tensor.numel() for tensor in tensors) // TRACKED | 1
    return torch.cat([tensor.detach().flatten()[::stride] for tensor in tensors]).double()


def for_diffusers(make):
    class Wrapped(ModelMixin, ConfigMixin):
        @register_to_config
        def __init__(self, version=1):
            super().__init__()
            self.net = make()

        def forward(self, inputs):
            return self.net(inputs)

    return Wrapped()


def train(folder, make, batch, make_optimizer):
    """Saves each class as its trainer does, and then the final weights and the true averages."""
    model = for_diffusers(make)
    optimizer = make_optimizer(model.parameters())
    diffusers = EMAModel(model.parameters(), model_cls=type(model), model_config=model.config)
    lucid, timm = EMA(model), ModelEmaV3(model)
    for name in ("ema-pytorch", "timm"):
        (folder / name).mkdir(parents=True)
    post_hoc = PostHocEMA(
        model, sigma_rels=STORED_WIDTHS, checkpoint_every_num_steps=GAP, checkpoint_folder=str(folder / "post-hoc")
    )
    powers = {width: gamma_for(width) + 1 for width in WIDTHS}
    true = dict.fromkeys(DECAYS + WIDTHS, flat(model.parameters()))
    for step in range(1, STEPS + 1):
        inputs, labels = batch(32)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        diffusers.step(model.parameters())
        lucid.update()
        timm.update(model, step=step)
        post_hoc.update()
        weights = flat(model.parameters())
        for key, average in true.items():
            debiased = (key - key**step) / (1 - key**step)
            true[key] = weights.lerp(average, (1 - 1 / step) ** powers[key] if key in powers else debiased)
        if step % GAP == 0:
            model.save_pretrained(folder / f"diffusers/checkpoint-{step}/unet")
            with torch.random.fork_rng():  # it builds a fresh model
                diffusers.save_pretrained(folder / f"diffusers/checkpoint-{step}/unet_ema")
            torch.save({}, folder / f"diffusers/checkpoint-{step}/optimizer.bin")
            torch.save(lucid.state_dict(), folder / f"ema-pytorch/step_{step}.pt")
            args = argparse.Namespace(model_ema_decay=timm.decay, model_ema_warmup=timm.use_warmup)
            sets = {"state_dict": model.state_dict(), "state_dict_ema": timm.module.state_dict()}
            torch.save({"arch": "net", "version": 2, "args": args, **sets}, folder / f"timm/step_{step}.pt")
    names = [name for name, _ in model.named_parameters()]
    torch.save({"names": names, "final": weights, "true": true}, folder / "truth.pt")


def errors(folder, library, option, values, **options):
    """For each number of save points and each target, on a scale where the final weights score 1."""
    truth, found = torch.load(folder / "truth.pt"), []
    for count in SAVE_POINTS:
        # Named one by one, or the saves between them would help to measure the decay.
        paths = [path for path in (folder / library).iterdir() if _step(path) % (STEPS // count) == 0]
        for value in values:
            result, true = {}, truth["true"][value]
            emacli.average(paths, result, dtype="float32", per="step", **{option: value}, **options)
            found.append(
                float((flat(result[n] for n in truth["names"]) - true).norm() / (truth["final"] - true).norm())
            )
    return found


def _step(path):
    return int(re.findall(r"\d+", path.name)[-1])


def known(folder, library, option="decay", values=DECAYS, **options):
    found = errors(folder, library, option, values, **options)
    met = sum(error < KNOWN_TARGET for error in found)
    return f"{statistics.median(found):.3f} (worst {max(found):.3f}); {met} of {len(found)}"


def measured(folder, library):
    """`trainer="none"` hides all that the files record about the schedule."""
    raw = errors(folder, library, "decay", DECAYS, source="raw")
    ours = errors(folder, library, "decay", DECAYS, stored_decay="auto", trainer="none")
    gains = [theirs / own for theirs, own in zip(raw, ours, strict=True)]
    is_met = statistics.median(gains) >= MEASURED_TARGET and min(gains) >= 1
    return f"{statistics.median(gains):.1f}x (worst {min(gains):.1f}x); {'met' if is_met else 'missed'}"


def column(folder):
    """One model's cells, by the row's title."""
    post_hoc = {"stored_sigma_rel": STORED_WIDTHS, "stored_every": 100}
    return {
        "diffusers `EMAModel`, recorded": known(folder, "diffusers", stored_decay="auto"),
        "ema-pytorch `EMA`, stated": known(folder, "ema-pytorch", stored_decay=0.9999),
        "timm `ModelEmaV3`, recorded": known(folder, "timm", stored_decay="auto"),
        "ema-pytorch `PostHocEMA`, stated": known(folder, "post-hoc", "sigma_rel", WIDTHS, **post_hoc),
        "diffusers `EMAModel`, measured": measured(folder, "diffusers"),
        "ema-pytorch `EMA`, measured": measured(folder, "ema-pytorch"),
        "timm `ModelEmaV3`, measured": measured(folder, "timm"),
    }


def pictures(count, shapes):
    """One of ten shapes, shifted and under noise."""
    labels, (down, right) = torch.randint(10, (count,)), torch.randint(12, (2, count, 1))
    rows, columns = (torch.arange(12) + down) % 12, (torch.arange(12) + right) % 12
    shifted = shapes[labels[:, None, None], rows[:, :, None], columns[:, None, :]]
    return (shifted + 0.7 * torch.randn(count, 12, 12))[:, None], labels


def batch_norm_rows(folder):
    """Test accuracy of a conv net: the true EMA, emacli's, and emacli's with the newest statistics."""
    shapes = nn.functional.interpolate(torch.randn(1, 10, 6, 6), scale_factor=2)[0]
    blocks = [
        (nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())
        for inputs, outputs, stride in ((1, 12, 1), (12, 24, 2), (24, 32, 1))
    ]
    model = nn.Sequential(*sum(blocks, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=2e-3)
    stored, true = ModelEmaV3(model, CONV_STORED), {decay: ModelEmaV3(model, decay) for decay in CONV_DECAYS}
    untouched = {name: buffer.clone() for name, buffer in model.named_buffers()}
    for step in range(1, CONV_STEPS + 1):
        inputs, labels = pictures(32, shapes)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        for average in (stored, *true.values()):
            average.update(model)
        for kind, buffers in (("averaged", {}), ("never updated", untouched)) if step % CONV_GAP == 0 else ():
            (folder / kind).mkdir(parents=True, exist_ok=True)
            sets = {"model": model.state_dict(), "ema": stored.module.state_dict() | buffers}
            torch.save(sets, folder / kind / f"step_{step}.pt")
    inputs, labels = pictures(5000, shapes)

    @torch.no_grad()
    def accuracy(net):
        return f"{(net.eval()(inputs).argmax(1) == labels).double().mean():.1%}"

    def rebuilt(kind, decay, **options):
        net = copy.deepcopy(model)
        emacli.average(folder / kind, net, stored_decay=CONV_STORED, decay=decay, no_debias=True, **options)
        return accuracy(net)

    for kind in ("averaged", "never updated"):
        for decay in CONV_DECAYS:
            yield kind, decay, accuracy(true[decay].module), rebuilt(kind, decay), rebuilt(kind, decay, buffers="copy")
