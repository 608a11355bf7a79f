"""The names that the output's tensors get."""

from dataclasses import replace

from emacli.base.errors import EmacliError
from emacli.base.spelling import option
from emacli.base.text import listing
from emacli.manifest import Model
from emacli.plan.tensors import Entry, copied_entries
from emacli.settings.parse import Settings
from emacli.tensors.table import Table


def named_entries(entries: list[Entry], model: Model, settings: Settings) -> list[Entry]:
    """Apply `--keys` and `--keep-prefix` to the main network. Under `both`, its raw weights go beside the average."""
    weights, writing = model.weights, settings.writing
    style, wrapped = writing.keys, weights.wrapped if writing.keep_prefix else {}
    if style == "plain" and not wrapped:
        return entries
    present = {name.partition(".")[0] for name in weights.tensors}
    modules = set() if style == "plain" else set(writing.ema_modules or weights.twins or present)
    if unknown := modules - present:
        raise EmacliError(
            f"{option('ema_module', sorted(unknown))}: the top-level modules are {listing(sorted(present), 12)}"
        )

    def renamed(name: str) -> str:
        module, dot, rest = name.partition(".")
        stored = wrapped.get(name, name)
        if module not in modules:
            return stored
        wrappers = stored.removesuffix(name) if stored.endswith(name) else ""
        return f"{wrappers}{module}{writing.ema_suffix}{dot}{rest}"

    def is_written(name: str) -> bool:
        return style != "both" or name.partition(".")[0] in modules or name not in weights.tensors

    named = [replace(entry, names=[renamed(name) for name in entry.names if is_written(name)]) for entry in entries]
    beside = copied_entries(Table((model.raw or weights).tensors), settings.tensors.dtype) if style == "both" else []
    for entry in beside:
        entry.names = [wrapped.get(name, name) for name in entry.names]
    return beside + [entry for entry in named if entry.names]
