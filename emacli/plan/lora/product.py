"""Plans one output that holds the weighted sum of the inputs' updates."""

from dataclasses import dataclass

import numpy as np

from emacli.base.errors import EmacliError
from emacli.base.notes import Notes
from emacli.base.spelling import option
from emacli.base.text import counted, listing
from emacli.manifest import Model
from emacli.plan.coefficients import Weighing
from emacli.plan.lora import configs
from emacli.plan.lora.adapter import PEFT_PREFIX, Adapter, adapters_of
from emacli.plan.lora.arithmetic import Loss
from emacli.plan.lora.choice import by_factors
from emacli.plan.lora.factors import Factors, Term, Workspace
from emacli.plan.lora.form import Form, applied_scale, choose_form
from emacli.plan.lora.others import other_entries
from emacli.plan.tensors import Entry, copied_entries
from emacli.settings.parse import Settings
from emacli.storage.sources import Memory
from emacli.tensors import floats
from emacli.tensors.dtypes import FLOAT32, DType
from emacli.tensors.records import Storage, Tensor, Weight
from emacli.tensors.table import Table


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
    _check_writable(adapters, model, reason, settings)
    shares = {own: share for own, share in zip(adapters, weighing.coefficients[0].tolist(), strict=True) if share}
    holders = _holders(list(shares), notes)
    form = choose_form(holders, newest, rules.lora_rank)
    modules = []
    for key, own in holders.items():
        terms = [Term(adapter, shares[adapter] * applied_scale(adapter, key) / form.scales[key]) for adapter in own]
        modules.append(Factors(key, terms, form.ranks[key], rules.dtype, workspace))
    tensors = {name: tensor for module in modules for name, tensor in module.tensors().items()}
    if form.is_newest:
        tensors |= {own.alpha: newest.tensor(own.alpha) for own in newest.modules.values() if own.alpha}
        model = configs.with_config(model, newest.configs.get("", {}))
    else:
        if form.alpha:
            tensors |= {own.module.alpha_name: _alpha(form.alpha, own.dtype) for own in modules}
        model = configs.describing(model, modules, list(shares), form.alpha)
    notes.note(f"the LoRAs' updates are summed, not their factors, as {reason}. The result has {form}")
    _tell_how_to_load(form, list(shares), newest, model, notes)
    table = Table(tensors)
    others = other_entries(adapters, sum(shares.values()), model, settings, notes)
    return Product(copied_entries(table, None, {}) + others, model, table, workspace.losses)


def describe_losses(losses: dict[str, Loss], rank: int) -> str:
    whole = Loss(*map(sum, zip(*(losses[key] for key in sorted(losses)), strict=True)))
    worst = max(sorted(losses), key=lambda key: losses[key].error)
    return (
        f"truncating {counted(len(losses), 'module')} to rank {rank} lost {whole.error:.2%} of their update "
        f"(in the Frobenius norm), and at most {losses[worst].error:.2%}, in '{worst}'"
    )


def _tell_how_to_load(form: Form, summed: list[Adapter], newest: Adapter, model: Model, notes: Notes) -> None:
    unscaled = [adapter for adapter in summed if adapter.scale(next(iter(adapter.modules))) is None]
    if unscaled and (not form.is_newest or len(unscaled) < len(summed)):
        # PEFT's names always come with a config. diffusers' need none.
        tell = notes.warn if any(key.startswith(PEFT_PREFIX) for key in form.ranks) else notes.note
        tell(
            f"no alpha is recorded for {listing(unscaled, 3)}, so alpha / rank is taken as 1. "
            "If all inputs were trained with another ratio, load the result with that same ratio"
        )
    if not newest.configs or configs.CONFIG in model.side_files or configs.EMBEDDED in model.checkpoint.metadata:
        return
    if form.is_newest:
        notes.note(f"the output has no config of its own; it fits that of {newest}")
    else:
        notes.warn(
            f"the output has no config, and those of the inputs do not fit it: load it with {form}, lora_alpha equal "
            f"to the rank, and no rsLoRA. An -o without a suffix writes a folder with that {configs.CONFIG}"
        )


def _check_writable(adapters: list[Adapter], model: Model, reason: str, settings: Settings) -> None:
    newest = adapters[-1]
    writing, beside = settings.writing, tuple(companion.prefix for companion in model.companions)
    if writing.bundle or writing.keys == "both":
        asked = option("bundle", True) if writing.bundle else option("keys", "both")
        raise EmacliError(
            f"{newest}: {asked} keeps the save's own ranks and scales, so it cannot hold the LoRAs' product, and "
            f"{reason}. Leave out {asked}, or accept an approximation with {option('lora', 'factors')}",
            *by_factors(adapters),
        )
    if any(key.startswith(beside) for key in newest.modules):
        raise EmacliError(
            f"{newest}: its LoRA is one of several networks, so its rank cannot change, and {reason}. Name the "
            f"adapters' own files, or accept an approximation with {option('lora', 'factors')}",
            *by_factors(adapters),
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


def _alpha(alpha: int, dtype: DType) -> Weight:
    data = floats.encode(np.array([alpha], np.float32), dtype)
    if floats.decode(data, dtype).item() != alpha:  # bfloat16 counts only to 256
        return _alpha(alpha, FLOAT32)
    return Tensor(dtype, (), Storage(Memory("alpha", data.tobytes()), 0, dtype.size))
