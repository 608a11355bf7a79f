"""fairseq (with data2vec), audiocraft and icefall."""

from emacli.conventions.hints import Hints
from emacli.formats.sidecars import parse_mapping
from emacli.records import Checkpoint, entries, lookup, number


def fairseq(checkpoint: Checkpoint) -> Hints | None:
    tree = checkpoint.tree
    step = number(lookup(tree, "optimizer_history", -1, "num_updates"))
    if step is None:
        return None
    extra = entries(lookup(tree, "extra_state"))
    epoch = number(lookup(extra, "train_iterator", "epoch"))
    if not extra.get("ema"):  # cfg.ema is there even when it is off; data2vec has its own
        decay = number(lookup(tree, "cfg", "model", "ema_end_decay"))
        return Hints("fairseq", step, epoch, decay=decay, submodules=("encoder.", "blocks."))
    # Saving widens half precision, so `ema` can look exact while only `ema_fp32_params` is.
    exact = bool(extra.get("ema_fp32_params"))
    return Hints(
        "fairseq",
        step,
        epoch,
        averages=(("extra_state", "ema_fp32_params" if exact else "ema"),),
        mirrors=(("extra_state", "ema"),) if exact else (),
        started=step >= (number(lookup(tree, "cfg", "ema", "ema_start_update")) or 0),
        decay=number(lookup(tree, "cfg", "ema", "ema_decay")),
    )


def audiocraft(checkpoint: Checkpoint) -> Hints | None:
    config = lookup(checkpoint.tree, "xp.cfg")
    if config is None:
        return None
    if isinstance(config, str):  # an export holds the best epoch's weights, which are the EMA's if it was on
        settings = lookup(parse_mapping(config, checkpoint.place.path, as_yaml=True), "optim", "ema")
        is_ema = str(lookup(settings, "use")).lower() == "true"
        return Hints("audiocraft", only_average=is_ema, decay=number(lookup(settings, "decay")), debiased=True)
    epochs = len(lookup(checkpoint.tree, "history") or ())
    per_epoch = number(lookup(config, "optim", "updates_per_epoch"))
    return Hints(
        "audiocraft",
        step=epochs * per_epoch if per_epoch else None,
        epoch=epochs,
        decay=number(lookup(config, "optim", "ema", "decay")),
        debiased=True,
    )


def icefall(checkpoint: Checkpoint) -> Hints | None:
    step = number(lookup(checkpoint.tree, "batch_idx_train"))
    if step is None:
        return None
    period = number(lookup(checkpoint.tree, "average_period")) or 1
    return Hints("icefall", step, running_mean=True, average_step=step // period * period, started=step >= period)
