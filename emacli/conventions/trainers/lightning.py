"""Lightning, and NeMo on top of it."""

from emacli.conventions.hints import Hints
from emacli.records import Checkpoint, entries, lookup, number


def nemo(checkpoint: Checkpoint) -> Hints | None:
    """The `-EMA` file looks like its raw sibling inside, so only its name tells."""
    optimizer = lookup(checkpoint.tree, "optimizer_states", 0)
    is_side_file = checkpoint.place.real_name.lower().endswith("-ema.ckpt")
    if is_side_file and "current_model_state" not in entries(checkpoint.tree):
        return Hints("NeMo", only_average=True, decay=number(lookup(optimizer, "decay")))
    groups = lookup(optimizer, "opt", "param_groups")
    if lookup(optimizer, "ema") is None or not isinstance(groups, list):
        return None
    return Hints("NeMo", group_sizes=tuple(len(lookup(group, "params")) for group in groups))


def lightning(checkpoint: Checkpoint) -> Hints | None:
    """With the weight-averaging callback, `state_dict` is the average."""
    tree = entries(checkpoint.tree)
    if "current_model_state" not in tree or "state_dict" not in tree:
        return Hints("Lightning") if "pytorch-lightning_version" in tree else None
    updates = [lookup(state, "latest_update_step") for state in entries(tree.get("callbacks")).values()]
    return Hints(
        "Lightning",
        averages=(("current_model_state",),),
        swapped=True,
        started=number(lookup(tree, "averaging_state", "n_averaged")) != 0,
        average_step=next(filter(None, map(number, updates)), None),
    )
