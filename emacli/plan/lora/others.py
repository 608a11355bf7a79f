"""The tensors that adapters hold besides their factors."""

from dataclasses import replace

from emacli.base.answers import Change
from emacli.base.errors import EmacliError
from emacli.base.notes import Notes
from emacli.base.spelling import option
from emacli.base.text import listing
from emacli.manifest import Model
from emacli.plan.lora.adapter import Adapter
from emacli.plan.tensors import Entry, matching, tensor_entries
from emacli.settings.parse import Settings
from emacli.settings.records import TensorRules
from emacli.tensors.table import Table

DIFFERENCES = (".diff", ".diff_b")  # LyCORIS's whole updates, which add up as they are


def other_entries(adapters: list[Adapter], total: float, model: Model, settings: Settings, notes: Notes) -> list[Entry]:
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
    if copied := sorted(matching("copy", rules.copy, layouts[0]) & factors.keys()):
        raise EmacliError(
            f"{newest}: {option('copy')} cannot take '{copied[0]}' out of a product. Narrow it, or use "
            f"{option('exclude')}"
        )
    entries = [entry for entry in tensor_entries(inputs, model.buffers, rules, notes) if entry.names[0] not in factors]
    if not settings.method.is_timed and abs(total - 1) > 1e-6:
        _check_scalable(entries, newest, total, rules)
    return entries


def _check_scalable(entries: list[Entry], newest: Adapter, total: float, rules: TensorRules) -> None:
    forced = matching("average", rules.average, newest.input.table.layout)
    names = [entry.names[0] for entry in entries if entry.action != "copy" and forced.isdisjoint(entry.names)]
    if whole := [name for name in names if not name.endswith(DIFFERENCES)]:
        raise EmacliError(
            f"{newest}: it holds whole weights beside the LoRA, and coefficients that sum to {total:.6g} would scale "
            f"those, not their updates: {listing(whole, 3)}. {option('copy')} takes them from the newest input, and "
            f"{option('average')} scales them anyway",
            Change("take them from the newest input", {"copy": [*rules.copy, *whole]}),
            Change("scale them too", {"average": [*rules.average, *whole]}),
        )
