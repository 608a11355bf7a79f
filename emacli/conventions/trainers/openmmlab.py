"""mmengine and mmcv 1.x, with mmagic, mmdetection, mmgen and LakonLab on top of them."""

import re
from typing import Literal

from emacli.conventions.hints import Hints
from emacli.records import Checkpoint, entries, lookup, number

PRIORITIES = {"HIGHEST": 0, "VERY_HIGH": 10, "HIGH": 30, "ABOVE_NORMAL": 40, "NORMAL": 50}


def mmengine(checkpoint: Checkpoint) -> Hints | None:
    """Every save exchanges the two sets, so `ema_state_dict` holds the raw weights."""
    tree = checkpoint.tree
    versioned = lookup(tree, "meta", "mmengine_version") is not None
    shadows = entries(lookup(tree, "ema_state_dict"))
    wrapped = "steps" in shadows or (versioned and any(str(name).startswith("module.") for name in shadows))
    has_hook = wrapped and "state_dict" in entries(tree)
    if not has_hook and not versioned:
        return None
    return Hints("mmengine", swapped=has_hook, decay=_decay(_hook(lookup(tree, "meta", "cfg"))))


def mmcv(checkpoint: Checkpoint) -> Hints | None:
    meta = entries(lookup(checkpoint.tree, "meta"))
    shadows = any(str(name).startswith("ema_") for name in entries(lookup(checkpoint.tree, "state_dict")))
    if "mmcv_version" not in meta and not (shadows and "iter" in meta):
        return None
    config = meta["config"] if isinstance(meta.get("config"), str) else ""
    step, named = number(meta.get("iter")), re.search(r"iter_(\d+)", checkpoint.place.real_name)
    if named and step == int(named[1]) - 1:  # saved before the counter moved on
        step = int(named[1])
    if not shadows:
        return Hints("mmcv", step=step)
    by_iteration = named or "IterBasedRunner" in config
    return Hints(
        "mmcv",
        step=step,
        swapped=False if by_iteration else _swapped(checkpoint.place.real_name, config),
        decay=_decay(_hook(config)),
    )


def _swapped(name: str, config: str) -> bool | Literal["unknown"]:
    """The sets are exchanged at the end of an epoch, so a save sees that only if its hook runs later."""
    hook = _hook(config)
    saver = re.search(r"checkpoint_config\s*=\s*dict\(([^()]*)", config)
    if name.startswith("best_") and "epoch_" in name:
        return True  # the evaluation hook saves, and it runs last
    if not hook or (saver and re.search(r"by_epoch\s*=\s*False", saver[1]) and "epoch_" not in name):
        return "unknown"
    return _priority(hook) < _priority(saver[1] if saver else "")


def _hook(config: object) -> str:
    """The arguments of the EMA hook, from a config's text."""
    calls = re.findall(r"dict\(([^()]*)", config) if isinstance(config, str) else []
    return next((call for call in calls if re.search(r"type\s*=\s*['\"]\w*EMAHook", call)), "")


def _priority(arguments: str) -> int:
    found = re.search(r"priority\s*=\s*['\"]?(\w+)", arguments)
    name = found[1].upper() if found else "NORMAL"
    return int(name) if name.isdecimal() else PRIORITIES.get(name, 100)


def _decay(hook: str) -> float | None:
    found = re.search(r"\bmomentum\s*=\s*([\d.e-]+)", hook)
    momentum = number(found[1]) if found else None
    return None if momentum is None else round(1 - momentum, 12)
