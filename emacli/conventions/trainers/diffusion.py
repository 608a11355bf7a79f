"""EDM2 and StyleGAN, ema-pytorch's post-hoc snapshots, guided-diffusion, diffusers and kohya."""

import re

from emacli.conventions.hints import Hints
from emacli.records import Checkpoint, entries, lookup, number


def nvlabs(checkpoint: Checkpoint) -> Hints | None:
    """These count images. Names hold thousands, rounded down from a multiple of 1024."""
    tree, name = entries(checkpoint.tree), checkpoint.place.real_name
    stds = lookup(tree, "ema", "stds")
    if isinstance(stds, list):
        return Hints("EDM2", unit="images", sigma_rels=tuple(filter(None, map(number, stds))))
    snapshot = re.fullmatch(r".*-(\d+)-(0\.\d+)\.pkl", name, re.I)
    if snapshot and "ema" in tree:
        images = (int(snapshot[1]) * 1000 + 999) // 1024 * 1024
        return Hints("EDM2", images, unit="images", sigma_rels=(float(snapshot[2]),))
    snapshot = re.fullmatch(r"network-snapshot-(\d+)\.pkl", name, re.I)
    return Hints("StyleGAN", int(snapshot[1]) * 1000, unit="images") if snapshot and "G_ema" in tree else None


def post_hoc_ema(checkpoint: Checkpoint) -> Hints | None:
    """`<profile>.<step>.pt`. The step inside is cast to float16, so only the name's is exact."""
    named = re.fullmatch(r"(\d+)\.(\d+)\.pt", checkpoint.place.real_name, re.I)
    if not named:
        return None
    other_profile = f"{int(not int(named[1]))}.{named[2]}.pt"
    if "initted" not in entries(checkpoint.tree) and not checkpoint.place.beside(other_profile):
        return None
    return Hints("ema-pytorch", int(named[2]), average_step=int(named[2]), profile_index=int(named[1]))


def guided_diffusion(checkpoint: Checkpoint) -> Hints | None:
    named = re.fullmatch(r"ema_(0\.\d+)_(\d+)\.pt", checkpoint.place.real_name, re.I)
    return Hints("guided-diffusion", int(named[2]), only_average=True, decay=float(named[1])) if named else None


def diffusers(checkpoint: Checkpoint) -> Hints | None:
    """`EMAModel.save_pretrained` puts its settings in the component's config."""
    configs = {role: config for role, config in checkpoint.beside.items() if "optimization_step" in config}
    if not configs:
        return None
    config = next(iter(configs.values()))
    step = number(config["optimization_step"])
    return Hints(
        "diffusers", step, only_average="config" in configs, started=step != 0, decay=number(config.get("decay"))
    )


def kohya(checkpoint: Checkpoint) -> Hints | None:
    metadata = checkpoint.metadata
    if "ss_steps" not in metadata:
        return None
    return Hints("kohya", number(metadata["ss_steps"]), number(metadata.get("ss_epoch")))
