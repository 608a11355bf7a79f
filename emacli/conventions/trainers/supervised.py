"""Composer, ultralytics, timm (with the torchvision references), the Hugging Face Trainer, and home-made side files."""

import re

from emacli.conventions.groups import is_named_as_average
from emacli.conventions.hints import Hints
from emacli.conventions.names import twin_name
from emacli.formats.files import stem
from emacli.records import Checkpoint, entries, lookup, number


def composer(checkpoint: Checkpoint) -> Hints | None:
    """A flag says whether `state.model` holds the EMA at the moment of saving."""
    state = lookup(checkpoint.tree, "state")
    clock = lookup(state, "timestamp", "Timestamp")
    algorithms = lookup(state, "algorithms")
    if clock is None and algorithms is None:
        return None
    step, epoch = number(lookup(clock, "batch")), number(lookup(clock, "epoch"))
    if isinstance(algorithms, list):
        path = next(((i, 1) for i, pair in enumerate(algorithms) if lookup(pair, 0) == "EMA"), ("EMA",))
    else:
        path = ("EMA",)
    ema = entries(lookup(algorithms, *path))
    return Hints(
        "Composer",
        step,
        epoch,
        averages=tuple(
            ("state", "algorithms", *path, "ema_model", part)
            for part in ("named_parameters_dict", "named_buffers_dict")
        ),
        merged=True,
        swapped=bool(ema.get("ema_weights_active")),
        started=bool(ema.get("ema_started", True)),
    )


def ultralytics(checkpoint: Checkpoint) -> Hints | None:
    """Stripping a finished run moves the EMA to `model`."""
    tree = entries(checkpoint.tree)
    if "train_args" not in tree or "updates" not in tree:
        return None
    return Hints("ultralytics", only_average=tree.get("epoch") == -1 and tree.get("ema") is None)


def timm(checkpoint: Checkpoint) -> Hints | None:
    tree = entries(checkpoint.tree)
    if "arch" in tree and "version" in tree and "state_dict" in tree:
        return Hints("timm", decay=number(lookup(tree, "args", "model_ema_decay")))
    # The references rescale the decay in `args`, so it is not the one that ran.
    return Hints("torchvision") if lookup(tree, "args", "model_ema_steps") else None


def transformers(checkpoint: Checkpoint) -> Hints | None:
    return Hints("Hugging Face Trainer") if "trainer_state" in checkpoint.beside else None


def side_file(checkpoint: Checkpoint) -> Hints | None:
    """`model_100_ema.pt` or `ema_100.pt`, but only if the raw file lies beside it and it names no EMA inside."""
    place = checkpoint.place
    name = stem(place.name)
    if checkpoint.recipe or not is_named_as_average(checkpoint):
        return None
    twins = {twin_name(name), *(re.sub("ema", word, name, flags=re.I) for word in ("model", "ckpt", "checkpoint"))}
    beside = any(twin and twin != name and place.beside(twin + place.name[len(name) :]) for twin in twins)
    return Hints(only_average=True) if beside else None
