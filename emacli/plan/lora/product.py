"""Plans one output that holds the weighted sum of the inputs' updates."""

from dataclasses import dataclass, replace

import numpy as np

from emacli.base.errors import EmacliError
from emacli.base.notes import Notes
from emacli.base.text import counted, listing
from emacli.manifest import Model
from emacli.plan.coefficients import Weighing
from emacli.plan.lora import configs
from emacli.plan.lora.adapter import PEFT_PREFIX, Adapter, adapters_of
from emacli.plan.lora.arithmetic import Loss
from emacli.plan.lora.factors import Factors, Term, Workspace
from emacli.plan.tensors import Entry, copied_entries, matching, tensor_entries
from emacli.settings.parse import Settings
from emacli.settings.records import TensorRules
from emacli.storage.sources import Memory
from emacli.tensors import floats
from emacli.tensors.dtypes import FLOAT32, DType
from emacli.tensors.records import Storage, Tensor, Weight
from emacli.tensors.table import Table

DIFFERENCES = (".diff", ".diff_b")  # LyCORIS's whole updates, which add up as they are


@dataclass(frozen=True)
class Product:
    entries: list[Entry]
    model: Model  # with its config and metadata rewritten
    table: Table  # of the computed tensors
    losses: dict[str, Loss]  # by module, filled in as the engine reads them


def plan_product(weighing: Weighing, model: Model, reason: str, settings: Settings, notes: Notes) -> Product:
    """`weighing` has one output."""
    rules, adapters, workspace = settings.tensors, adapters_of(weighing.inputs), Workspace()
    newest = adapters[-1]
    _check_writable(newest, model, reason, settings)
    shares = {own: share for own, share in zip(adapters, weighing.coefficients[0].tolist(), strict=True) if share}
    holders = _holders(list(shares), notes)
    totals = {key: sum(adapter.rank(key) for adapter in own) for key, own in holders.items()}
    ranks = {key: min(total, rules.lora_rank or total) for key, total in totals.items()}
    scales = {(adapter, key): adapter.scale(key) for key, own in holders.items() for adapter in own}

    # If no rank changes, the newest input's config and alphas stay true. Otherwise every alpha becomes its rank.
    kept = {key: newest.scale(key) for key in newest.modules}
    keeps_form = ranks == {key: newest.rank(key) for key in newest.modules} and 0 not in kept.values()
    modules = []
    for key, own in holders.items():
        scale = _or_one(kept[key]) if keeps_form else 1
        terms = [Term(adapter, shares[adapter] * _or_one(scales[adapter, key]) / scale) for adapter in own]
        modules.append(Factors(key, terms, ranks[key], rules.dtype, workspace))
    tensors = {name: tensor for module in modules for name, tensor in module.tensors().items()}
    if keeps_form:
        tensors |= {own.alpha: newest.tensor(own.alpha) for own in newest.modules.values() if own.alpha}
        model = configs.with_config(model, newest.configs.get("", {}))
    else:
        if not newest.configs and any(adapter.alphas for adapter in shares):
            tensors |= {own.module.alpha_name: _alpha(own.rank, own.dtype) for own in modules}
        model = configs.describing(model, modules, list(shares))

    low, high = min(ranks.values()), max(ranks.values())
    rank = f"rank {high}" if low == high else f"ranks {low} to {high}"
    notes.note(f"the LoRAs' updates are summed, not their factors, as {reason}. The result has {rank}")
    unscaled = list(dict.fromkeys(adapter for (adapter, _), scale in scales.items() if scale is None))
    if unscaled and (not keeps_form or len(unscaled) < len(shares)):
        tell = notes.warn if any(key.startswith(PEFT_PREFIX) for key in ranks) else notes.note
        tell(
            f"no alpha is recorded for {listing(unscaled, 3)}, so alpha / rank is taken as 1. "
            "If all inputs were trained with another ratio, load the result with that same ratio"
        )
    is_described = configs.CONFIG in model.side_files or configs.EMBEDDED in model.checkpoint.metadata
    if newest.configs and not is_described and not keeps_form:
        notes.warn(
            f"the output has no {configs.CONFIG}, and the inputs' no longer fits: load it with {rank}, lora_alpha "
            "equal to the rank, and no rsLoRA. An -o without a suffix writes a folder with that config"
        )
    table = Table(tensors)
    entries = copied_entries(table, None, {}) + _other_entries(adapters, sum(shares.values()), model, settings, notes)
    return Product(entries, model, table, workspace.losses)


def describe_losses(losses: dict[str, Loss], rank: int) -> str:
    whole = Loss(*map(sum, zip(*(losses[key] for key in sorted(losses)), strict=True)))
    worst = max(sorted(losses), key=lambda key: losses[key].error)
    return (
        f"truncating {counted(len(losses), 'module')} to rank {rank} lost {whole.error:.2%} of their update "
        f"(in the Frobenius norm), and at most {losses[worst].error:.2%}, in '{worst}'"
    )


def _or_one(scale: float | None) -> float:
    """diffusers and kohya apply an adapter that records no alpha as it is."""
    return 1.0 if scale is None else scale


def _check_writable(newest: Adapter, model: Model, reason: str, settings: Settings) -> None:
    writing, beside = settings.writing, tuple(companion.prefix for companion in model.companions)
    if writing.bundle or writing.keys == "both":
        option = "--bundle" if writing.bundle else "--keys both"
        raise EmacliError(
            f"{newest}: {option} keeps the save's own ranks and scales, so it cannot hold the LoRAs' product, and "
            f"{reason}. Leave out {option}, or accept an approximation with --lora factors"
        )
    if any(key.startswith(beside) for key in newest.modules):
        raise EmacliError(
            f"{newest}: its LoRA is one of several networks, so its rank cannot change, and {reason}. "
            "Name the adapters' own files, or accept an approximation with --lora factors"
        )


def _holders(adapters: list[Adapter], notes: Notes) -> dict[str, list[Adapter]]:
    """The adapters that have each module. To the others, its update is zero."""

    def layer(adapter: Adapter, key: str) -> tuple[object, ...]:
        return adapter.part(key, "up").shape[0], *adapter.part(key, "down").shape[1:]

    keys = dict.fromkeys(key for adapter in reversed(adapters) for key in adapter.modules)
    holders = {key: [adapter for adapter in adapters if key in adapter.modules] for key in keys}
    for key, (*others, last) in holders.items():
        for other in others:
            if layer(other, key) != layer(last, key):
                raise EmacliError(
                    f"{other}: '{key}' adapts a weight of shape {layer(other, key)}, but {layer(last, key)} in "
                    f"{last}. Use adapters of one base model"
                )
            if other.modules[key].parts.keys() != last.modules[key].parts.keys():
                raise EmacliError(f"only one of {other} and {last} has a bias in '{key}'. Leave that adapter out")
    if partial := [key for key, own in holders.items() if len(own) < len(adapters)]:
        tell = notes.warn if len(partial) == len(holders) else notes.note
        tell(f"not every input adapts {listing(partial, 3)}; the others count as an update of zero there")
    return holders


def _alpha(rank: int, dtype: DType) -> Weight:
    data = floats.encode(np.array([rank], np.float32), dtype)
    if floats.decode(data, dtype).item() != rank:  # bfloat16 counts only to 256
        return _alpha(rank, FLOAT32)
    return Tensor(dtype, (), Storage(Memory("alpha", data.tobytes()), 0, dtype.size))


def _other_entries(
    adapters: list[Adapter], total: float, model: Model, settings: Settings, notes: Notes
) -> list[Entry]:
    """Whole weights, such as PEFT's `modules_to_save`, are averaged as those of any model."""
    rules, newest = settings.tensors, adapters[-1]
    factors = {name: newest.tensor(name) for module in newest.modules.values() for name in module.names}

    def comparable(adapter: Adapter) -> Table:
        """With the newest input's factors, so that only the other tensors can disagree."""
        own = {name for module in adapter.modules.values() for name in module.names}
        rest = [name for name in adapter.input.table.layout.names if name not in own]
        return Table(factors | {name: adapter.tensor(name) for name in rest}, layouts)

    layouts = [newest.input.table.layout]
    inputs = [*(replace(own.input, table=comparable(own)) for own in adapters[:-1]), newest.input]
    if copied := sorted(matching("--copy", rules.copy, layouts[0]) & factors.keys()):
        raise EmacliError(f"{newest}: --copy cannot take '{copied[0]}' out of a product. Narrow it, or use --exclude")
    entries = [entry for entry in tensor_entries(inputs, model.buffers, rules, notes) if entry.names[0] not in factors]
    if not settings.method.is_timed and abs(total - 1) > 1e-6:
        _check_scalable(entries, newest, total, rules)
    return entries


def _check_scalable(entries: list[Entry], newest: Adapter, total: float, rules: TensorRules) -> None:
    forced = matching("--average", rules.average, newest.input.table.layout)
    names = [entry.names[0] for entry in entries if entry.action != "copy" and forced.isdisjoint(entry.names)]
    if whole := [name for name in names if not name.endswith(DIFFERENCES)]:
        raise EmacliError(
            f"{newest}: it holds whole weights beside the LoRA, and coefficients that sum to {total:.6g} would scale "
            f"those, not their updates: {listing(whole, 3)}. --copy takes them from the newest input, and --average "
            "scales them anyway"
        )
