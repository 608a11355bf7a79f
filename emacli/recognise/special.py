"""What a few trainers need beyond their TOML file. Each function returns changes to the traits found so far."""

import re
from collections.abc import Callable
from typing import Any, Literal

from emacli.formats.sidecars import parse_mapping
from emacli.manifest import Ramp
from emacli.recognise.ema_keys import interval, ramp_of_class
from emacli.recognise.facts import Facts
from emacli.tensors.records import entries, lookup, number

Values = dict[str, Any]
PRIORITIES = {"HIGHEST": 0, "VERY_HIGH": 10, "HIGH": 30, "ABOVE_NORMAL": 40, "NORMAL": 50}
PRIORITIES |= {"BELOW_NORMAL": 60, "LOW": 70, "VERY_LOW": 90, "LOWEST": 100}


def mmengine(facts: Facts, _: Values) -> Values:
    return _schedule(_ema_hook(facts.get("meta.cfg")))


def mmcv(facts: Facts, _: Values) -> Values:
    config, name = str(facts.get("meta.config") or ""), facts.place.real_name
    step, named = facts.number("meta.iter"), facts.number(r"name:iter_(\d+)")
    step = named if named and step == named - 1 else step  # saved before the counter moved on
    if not facts.holds("state_dict.ema_*"):
        return {"step": step}
    by_iteration = named is not None or "IterBasedRunner" in config
    return {"step": step, "swapped": not by_iteration and _exchanged(name, config)} | _schedule(_ema_hook(config))


def _exchanged(name: str, config: str) -> bool | Literal["unknown"]:
    """The sets are exchanged at the end of an epoch, so a save sees that only if its hook runs later."""
    hook = _ema_hook(config)
    saver = re.search(r"checkpoint_config\s*=\s*dict\(([^()]*)", config)
    if name.startswith("best_") and "epoch_" in name:
        return True  # the evaluation hook saves, and it runs last
    if not hook or (saver and re.search(r"by_epoch\s*=\s*False", saver[1]) and "epoch_" not in name):
        return "unknown"
    first, second = _priority(hook), _priority(saver[1] if saver else "")
    return "unknown" if first is None or second is None else first < second


def _ema_hook(config: object) -> str:
    """The arguments of the EMA hook, from a config's text."""
    calls = re.findall(r"dict\(([^()]*)", config) if isinstance(config, str) else []
    return next((call for call in calls if re.search(r"type\s*=\s*['\"]\w*EMAHook", call)), "")


def _priority(arguments: str) -> int | None:
    found = re.search(r"priority\s*=\s*['\"]?(\w+)", arguments)
    name = found[1].upper() if found else "NORMAL"
    return int(name) if name.isdecimal() else PRIORITIES.get(name)


def _schedule(hook: str) -> Values:
    def argument(name: str) -> float | None:
        found = re.search(rf"\b{name}\s*=\s*([\d.e-]+)", hook)
        return number(found[1]) if found else None

    momentum, warmup = argument("momentum"), "none"
    if "ExpMomentum" in hook:
        warmup = f"ultralytics:tau={argument('gamma') or argument('total_iter') or 2000}"
    elif "MomentumAnnealing" in hook:
        warmup = f"mmengine:gamma={argument('gamma') or 100}"
    elif begin := argument("begin_iter"):
        warmup = f"delayed:after={begin + 1}"
    return {
        "decay": None if momentum is None else round(1 - momentum, 12),
        "ramp": Ramp(warmup, every=interval(argument("interval"))) if hook else None,
    }


def lightning(facts: Facts, values: Values) -> Values:
    callbacks = entries(facts.get("callbacks")).values()
    scores = {lookup(callback, "monitor"): lookup(callback, "current_score") for callback in callbacks}
    changes: Values = {"scores": {name: score for name, score in scores.items() if isinstance(name, str)}}
    if global_step := values["step"]:
        changes["global_step"], changes["step"] = global_step, _batches_that_stepped(facts, global_step)
        if values["average_step"]:  # the callback notes the `global_step` of its last update
            changes["average_step"] = round(values["average_step"] * changes["step"] / global_step)
    return changes


def _batches_that_stepped(facts: Facts, global_step: float) -> float:
    """Since Lightning 1.6, `global_step` adds up the steps of all optimizers, so a GAN's runs at twice the pace."""
    states = facts.get("optimizer_states")
    optimizers = len(states) if isinstance(states, list) else 0  # `save_weights_only` drops them
    batches = facts.number("loops.fit_loop.epoch_loop.state_dict._batches_that_stepped")
    if batches is None:  # it is saved since 1.6.5
        counts_each = str(facts.get("pytorch-lightning_version")).startswith("1.6.")
        return global_step // optimizers if counts_each and optimizers else global_step
    if optimizers == 1 or global_step <= batches + 1:
        return global_step
    # The counter moves after the hooks of a batch and of its validation, so a save from those is one behind.
    begun = facts.number("loops.fit_loop.epoch_loop.batch_progress.total.ready")
    is_behind = begun == batches + 1 or global_step == optimizers * (batches + 1)
    return batches + is_behind


def nemo(facts: Facts, _: Values) -> Values:
    groups = facts.get("optimizer_states.0.opt.param_groups")
    return {"group_sizes": tuple(len(lookup(group, "params")) for group in groups)} if isinstance(groups, list) else {}


def transformers(facts: Facts, values: Values) -> Values:
    history = facts.get("trainer_state.json:log_history")
    rows = [entry for entry in history if lookup(entry, "step") == values["step"]] if isinstance(history, list) else []
    return {"scores": {name: value for entry in rows for name, value in entries(entry).items()}}


def fairseq(facts: Facts, values: Values) -> Values:
    if not values.get("ema"):
        return {}
    start = facts.number("cfg.ema.ema_start_update") or 0
    warmup = f"delayed:after={start - 1}" if start > 1 else "none"
    ramp = Ramp(warmup, is_recorded=True, every=interval(facts.number("cfg.ema.ema_update_freq")))
    return {"ramp": ramp, "updates": 0 if (values["step"] or 0) < start else None}


def timm(facts: Facts, _: Values) -> Values:
    """Versions without the flag had no warm-up."""
    warmup = facts.number("args.model_ema_warmup")
    return {"ramp": Ramp("timm" if warmup else "none", is_recorded=warmup is not None)}


def audiocraft(facts: Facts, _: Values) -> Values:
    config = facts.get("xp.cfg")
    if isinstance(config, str):  # an export holds the best epoch's weights, which are the EMA's if it was on
        settings = lookup(parse_mapping(config, facts.place.path, as_yaml=True), "optim", "ema")
        return {
            "only_average": str(lookup(settings, "use")).lower() == "true",
            "decay": number(lookup(settings, "decay")),
        }
    epochs, per_epoch = len(facts.get("history") or ()), facts.number("xp.cfg.optim.updates_per_epoch")
    return {"step": epochs * per_epoch if per_epoch else None, "epoch": epochs}


def icefall(facts: Facts, values: Values) -> Values:
    period = facts.number("average_period") or 1
    updates = (values["step"] or 0) // period
    return {"average_step": updates * period, "updates": updates}


def nvlabs(facts: Facts, values: Values) -> Values:
    """Snapshots are named in thousands of images. EDM2 rounds those down from a multiple of 1024."""
    thousands = facts.number(r"name:-(\d+)(?:-0\.\d+)?\.pkl$")
    if thousands is None:
        return {}
    return {"step": (thousands * 1000 + 999) // 1024 * 1024 if values.get("sigma_rels") else thousands * 1000}


def ultralytics(facts: Facts, _: Values) -> Values:
    """Stripping clears the epoch, but the file's metrics are those of one row of the run's results."""
    metrics, results = entries(facts.get("train_metrics")), entries(facts.get("train_results"))
    if facts.holds("ema") or not isinstance(results.get("epoch"), list):
        return {}
    columns = {name: number(value) or 0 for name, value in metrics.items() if name in results}
    rows = [
        row
        for row in range(len(results["epoch"]))
        if columns and all(abs((number(results[name][row]) or 0) - value) < 1e-4 for name, value in columns.items())
    ]
    return {"epoch": (number(results["epoch"][rows[-1]]) or 1) - 1} if rows else {}


def diffusers(facts: Facts, _: Values) -> Values:
    """`EMAModel.save_pretrained` puts its settings in its own config, whichever folder that is in."""
    folders = [name + "/" for name in facts.save.parts] if facts.place.is_folder else []
    for folder in ["", *folders]:
        if (step := facts.number(f"{folder}config.json:optimization_step")) is not None:
            config = facts.get(f"{folder}config.json:")

            def setting(name: str, config: Any = config) -> float | None:
                return number(lookup(config, name))

            schedule = {"decay": setting("decay"), "ramp": ramp_of_class(setting)}
            return {"step": step, "updates": step, "only_average": not folder, **schedule}
    return {}


SPECIAL: dict[str, Callable[[Facts, Values], Values]] = {
    function.__name__: function
    for function in (
        *(audiocraft, diffusers, fairseq, icefall, lightning, mmcv),
        *(mmengine, nemo, nvlabs, timm, transformers, ultralytics),
    )
}
