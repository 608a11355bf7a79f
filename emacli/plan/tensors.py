"""Checks that the inputs agree, and decides what happens to each tensor."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import translate
from typing import Literal, NamedTuple

from emacli.base.answers import Change
from emacli.base.errors import EmacliError
from emacli.base.notes import Notes
from emacli.base.spelling import option
from emacli.base.text import counted, listing
from emacli.formats.layout import Slot
from emacli.manifest import Snapshot
from emacli.plan.lora.adapter import differing_setting
from emacli.plan.lora.names import find_modules
from emacli.settings.records import TensorRules
from emacli.tensors.dtypes import DType
from emacli.tensors.gather import same_values
from emacli.tensors.names import BATCH_NORM
from emacli.tensors.records import Shape, dense_order
from emacli.tensors.table import Layout, Table

# A statistic is averaged, except in the outputs where that could make it invalid.
Action = Literal["average", "statistic", "copy"]

_SCALE = re.compile(r"(\w*_)?(scales?|scale_inv|scale_2|scale_weight|absmax|quant_map|zero_point|qzeros)|SCB")


class Window(NamedTuple):
    whole: "Entry"
    corner: Shape


@dataclass(eq=False, slots=True)
class Entry(Slot):
    """A tensor of the output, and the newest input's tensor that it stands for."""

    table: Table
    row: int
    action: Action = "copy"
    order: Shape | None = None  # the order of dimensions in which it is best read
    keep_order: bool = False  # and whether it is written in that order too
    is_bucket: bool = False  # its padding may hold anything, so the weights that it repeats are checked instead
    window: Window | None = None  # if it is one box of a tensor
    terms: tuple[Table, ...] = ()  # then, what is summed in place of the inputs' whole tensors

    @property
    def source_name(self) -> str:
        return self.table.layout.names[self.row]

    @property
    def row_length(self) -> int:
        """Elements per step along the outermost dimension of `order`."""
        return math.prod(self.shape) // self.shape[self.order[0]] if self.order else 1


def copied_entries(table: Table, dtype: DType | None, ties: dict[int, int] | None = None) -> list[Entry]:
    """Every tensor of a table, once however many names it has."""
    layout = table.layout
    ties = table.ties() if ties is None else ties
    quantized = quantized_names(layout) if dtype else set()
    entries: dict[int, Entry] = {}
    for row, (name, own, shape, strides) in enumerate(
        zip(layout.names, layout.dtypes, layout.shapes, layout.strides, strict=True)
    ):
        if row in ties:
            entries[ties[row]].names.append(name)
            continue
        cast = dtype if dtype and own.kind == "float" and name not in quantized else own
        entries[row] = Entry([name], shape, cast, table, row, order=strides and dense_order(shape, strides))
    return list(entries.values())


def plan_entries(inputs: list[Snapshot], buffers: Collection[str], rules: TensorRules, notes: Notes) -> list[Entry]:
    """Every tensor is averaged on its own, a LoRA's factors too."""
    if difference := next(filter(None, (differing_setting(input, inputs[-1]) for input in inputs)), None):
        raise EmacliError(f"{difference}. {_unlike_loras()}")
    if len(inputs) > 1 and find_modules(inputs[-1].table.layout.names):
        notes.note("LoRA factors are averaged one by one, as an EMA during training would; their product is not")
    return tensor_entries(inputs, buffers, rules, notes)


def _unlike_loras() -> str:
    remedy = f"Use `average` with {option('lora', 'product')}"
    return f"LoRAs that differ in rank or alpha cannot be averaged factor by factor. {remedy}"


def tensor_entries(inputs: list[Snapshot], buffers: Collection[str], rules: TensorRules, notes: Notes) -> list[Entry]:
    newest = inputs[-1].table
    layout = newest.layout
    forced = matching("average", rules.average, layout)
    copied = {name for name in layout.names if name.endswith(("num_batches_tracked", "_extra_state"))}
    copied = (copied | _spectral_norm(layout)) - forced | matching("copy", rules.copy, layout)
    if whole := [
        name for name in rules.average if name in layout.rows and not layout.dtypes[layout.rows[name]].averages
    ]:
        raise EmacliError(f"{option('average', whole[0])}: it is not a float tensor, so it can only be copied")
    if inputs[-1].recorded:
        copied |= _never_moved(inputs, copied, buffers)
    else:
        for input in {input.table.layout: input for input in reversed(inputs)}.values():
            copied |= _check_agreement(input, inputs[-1], copied, rules, notes)
    constant = (quantized_names(layout) | _lora_alphas(layout)) - copied - forced
    _check_constant(inputs, sorted(constant, key=layout.rows.__getitem__))
    copied |= constant

    entries = copied_entries(newest, rules.dtype, _shared_ties(inputs))
    statistic: Action = "copy" if rules.buffers == "copy" else "statistic"
    for entry in entries:
        if entry.dtype.averages and copied.isdisjoint(entry.names):
            is_statistic = entry.names[0].endswith(BATCH_NORM) or entry.names[0] in buffers
            entry.action = statistic if is_statistic and forced.isdisjoint(entry.names) else "average"
            entry.is_bucket = entry.names[0] in inputs[-1].buckets
    return entries


def matching(name: str, patterns: tuple[str, ...], layout: Layout) -> set[str]:
    matched: set[str] = set()
    for pattern in patterns:
        found = {pattern} if pattern in layout.rows else set(filter(re.compile(translate(pattern)).match, layout.names))
        if not found:
            raise EmacliError(
                f"{option(name, pattern)} matches no tensor. The names look like {listing(layout.names, 3)}"
            )
        matched |= found
    return matched


def _spectral_norm(layout: Layout) -> set[str]:
    """Power-iteration vectors, which are derived from the weight."""

    def is_parametrized(name: str) -> bool:
        found = re.fullmatch(r"(.*parametrizations\.\w+)\.\d+\._[uv]", name)
        return found is not None and f"{found[1]}.original" in layout.rows

    vectors = [name for name in layout.names if name.endswith(("_u", "_v"))]
    return {name for name in vectors if name[:-1] + "orig" in layout.rows or is_parametrized(name)}


def _never_moved(terms: list[Snapshot], copied: set[str], buffers: Collection[str]) -> set[str]:
    """A recording's differences hold only the tensors that moved, and all hold the same."""
    newest, moved = terms[-1], terms[1].table.layout.rows
    if newest.lacks_trained_weights and (lost := sorted((copied & moved.keys()).difference(buffers))):
        raise EmacliError(f"{option('copy', lost[0])}: a recording keeps raw weights only at its last save")
    return newest.table.layout.rows.keys() - moved


def _check_agreement(input: Snapshot, newest: Snapshot, copied: set[str], rules: TensorRules, notes: Notes) -> set[str]:
    """Returns the newest input's keys that this one lacks."""
    own, wanted = input.table.layout, newest.table.layout
    if own is wanted:
        return set()
    lacking = [name for name in wanted.names if name not in own.rows]
    extra = [name for name in own.names if name not in wanted.rows]
    if len(lacking) == len(wanted.names):
        raise EmacliError(
            f"{input} and {newest} share no keys: {listing(own.names, 2)}; and {listing(wanted.names, 2)}"
        )
    if (lacking or extra) and not rules.copy_missing:
        short, names, full = (input, lacking, newest) if lacking else (newest, extra, input)
        raise EmacliError(
            f"{short}: it lacks {counted(len(names), 'key')} that {full} has: {listing(names)}. With "
            f"{option('missing', 'copy')}, the output has the newest input's keys and copies those that any input "
            "lacks",
            Change("keep the newest input's keys", {"missing": "copy"}),
        )
    if lacking:
        notes.note(f"copied from the newest input, as {input} lacks them: {listing(lacking)}")
    for name, dtype, shape in zip(wanted.names, wanted.dtypes, wanted.shapes, strict=True):
        row = own.rows.get(name)
        if row is None or name in copied:
            continue
        if own.shapes[row] != shape:
            cause = _unlike_loras() if find_modules((name,)) else "Is it another model's?"
            raise EmacliError(f"{input}: '{name}' has shape {own.shapes[row]}, but {shape} in {newest}. {cause}")
        if own.dtypes[row].kind != dtype.kind:
            kinds = {key: kind.kind for key, kind in zip(own.names, own.dtypes, strict=True) if key not in copied}
            unlike = [
                key
                for key, new in zip(wanted.names, wanted.dtypes, strict=True)
                if kinds.get(key, new.kind) != new.kind
            ]
            change = Change(f"take {listing(unlike, 3)} from the newest input", {"copy": [*rules.copy, *unlike]})
            raise EmacliError(
                f"{input}: '{name}' is {own.dtypes[row]}, but {dtype} in {newest}. {option('copy', name)} takes the "
                "newest",
                change,
            )
    return set(lacking)


def _lora_alphas(layout: Layout) -> set[str]:
    return {module.alpha for module in find_modules(layout.names).values() if module.alpha}


def quantized_names(layout: Layout) -> set[str]:
    """Integer or float8 weights that have scales beside them, and those scales."""
    coded = {dtype for dtype in set(layout.dtypes) if not dtype.averages or dtype.size == 1}
    small = {dtype for dtype in coded if dtype.size == 1 and dtype.name != "bool"}
    codes = [
        name
        for name, dtype, shape in zip(layout.names, layout.dtypes, layout.shapes, strict=True)
        if dtype in coded and shape and (dtype in small or re.search(r"(weight\w*|blocks|_data|proj)$", name))
    ]
    if not codes:
        return set()
    scales: dict[str, list[str]] = {}
    for name in layout.names:
        owner, _, leaf = name.rpartition(".")
        if _SCALE.fullmatch(leaf) and leaf != "logit_scale":
            scales.setdefault(owner, []).append(name)
    found: set[str] = set()
    for name in codes:
        beside = scales.get(name, []) + scales.get(name.rpartition(".")[0], [])
        if "mask" in name or name.endswith(("bias", "_extra_state")):  # causal masks, which old models store as uint8
            continue
        if beside or layout.dtypes[layout.rows[name]].kind == "packed":
            found.update((name, *beside))
    return found


def _check_constant(inputs: list[Snapshot], names: list[str]) -> None:
    newest = inputs[-1]
    for name in names:
        wanted = newest.table.tensor(newest.table.layout.rows[name])
        for input in inputs[:-1]:
            if not same_values(input.table.tensor(input.table.layout.rows[name]), wanted):
                cause = "Quantized weights do not average; use the unquantized checkpoints"
                if name.endswith(".alpha"):
                    cause = _unlike_loras()
                raise EmacliError(f"{input}: '{name}' differs from that in {newest}. {cause}")


def _shared_ties(inputs: list[Snapshot]) -> dict[int, int]:
    """Names are computed once only if they are one tensor in every input that has them."""
    names = inputs[-1].table.layout.names
    ties = inputs[-1].table.ties()

    def tied(table: Table, *rows: int) -> bool:
        own = [table.layout.rows.get(names[row]) for row in rows]
        return len({table.tensor(row).identity for row in own if row is not None}) == 1

    return {row: twin for row, twin in ties.items() if all(tied(input.table, row, twin) for input in inputs[:-1])}
