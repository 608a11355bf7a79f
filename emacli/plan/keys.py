"""The names that the output's tensors get."""

from emacli.conventions.sets import WeightSet
from emacli.dtypes import DType
from emacli.errors import EmacliError, UsageError
from emacli.options import AverageOptions, globs
from emacli.plan.tensors import Entry, copied_entries
from emacli.series.table import Table
from emacli.text import listing


def check_key_options(options: AverageOptions) -> None:
    renames = options.get("keys", "plain") != "plain"
    if not renames and ("ema_suffix" in options or "ema_module" in options):
        raise UsageError("--ema-suffix and --ema-module need --keys ema or --keys both")
    suffix = options.get("ema_suffix", "_ema")
    if not suffix or "." in suffix:
        raise UsageError(f"--ema-suffix '{suffix}': expected text without dots, such as _ema2")
    if "bundle" in options and (renames or "dtype" in options or "keep_prefix" in options):
        raise UsageError("--bundle keeps the checkpoint's own names and types: drop --keys, --dtype and --keep-prefix")


def named_entries(
    entries: list[Entry], weights: WeightSet, raw: WeightSet, dtype: DType | None, options: AverageOptions
) -> list[Entry]:
    """Apply `--keys` and `--keep-prefix`. `weights` is what was averaged, and `raw` goes beside it under `both`."""
    style = options.get("keys", "plain")
    wrapped = weights.wrapped if "keep_prefix" in options else {}
    if style == "plain" and not wrapped:
        return entries
    present = {name.partition(".")[0] for name in weights.tensors}
    modules = set() if style == "plain" else set(globs(options.get("ema_module"))) or weights.twins or present
    if unknown := modules - present:
        raise EmacliError(
            f"--ema-module {listing(sorted(unknown))}: the top-level modules are {listing(sorted(present), 12)}"
        )

    def renamed(name: str) -> str:
        module, dot, rest = name.partition(".")
        stored = wrapped.get(name, name)
        if module not in modules:
            return stored
        return (
            stored.removesuffix(name) * stored.endswith(name)
            + f"{module}{options.get('ema_suffix', '_ema')}{dot}{rest}"
        )

    for entry in entries:
        kept = [name for name in entry.names if style != "both" or name.partition(".")[0] in modules]
        entry.names = list(map(renamed, kept))
    beside = copied_entries(Table(raw.tensors), dtype) if style == "both" else []
    for entry in beside:
        entry.names = [wrapped.get(name, name) for name in entry.names]
    return beside + [entry for entry in entries if entry.names]
