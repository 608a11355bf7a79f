"""The plan: all that a run will do. `--dry-run` reports it, and the engine carries it out."""

import hashlib
import re
from dataclasses import dataclass, replace
from typing import Any

from emacli.conventions.contents import Contents
from emacli.conventions.names import unwrapped
from emacli.conventions.sets import WeightSet
from emacli.errors import UsageError
from emacli.formats.files import WEIGHT_SUFFIX
from emacli.notes import Notes
from emacli.options import AverageOptions
from emacli.outputs.destinations import Destination
from emacli.outputs.folder import folder_layout
from emacli.outputs.layout import OutputLayout
from emacli.outputs.safetensors import add_safetensors, all_names, output_metadata
from emacli.outputs.torch_file import plain, torch_layout
from emacli.plan.bundle import Bundle
from emacli.plan.coefficients import Weighing
from emacli.plan.jobs import Job, make_jobs
from emacli.plan.keys import named_entries
from emacli.plan.tensors import Entry, output_dtype
from emacli.storage.sources import Resident, Source
from emacli.text import listing


@dataclass
class Plan:
    entries: list[Entry]
    jobs: list[Job]
    destinations: list[Destination]
    layouts: list[OutputLayout]
    sources: list[Source]  # every file that the result depends on

    @property
    def bytes_to_read(self) -> int:
        return sum(job.values * job.bytes_per_element for job in self.jobs)

    @property
    def outputs(self) -> int:
        return max(1, len(self.layouts))

    @property
    def paths_and_sizes(self) -> list[tuple[str, int]]:
        return [(str(d.path), layout.size) for d, layout in zip(self.destinations, self.layouts, strict=True)]

    def digest(self) -> str:
        """Equal on ranks that will read the same bytes and compute the same result."""
        digest = hashlib.sha256(repr([(e.names, e.shape, e.dtype, e.action) for e in self.entries]).encode())
        digest.update(repr([d.path.name for d in self.destinations] + [each.size for each in self.layouts]).encode())
        for job in self.jobs:
            digest.update(b"" if job.coefficients is None else job.coefficients.tobytes())
        for table in dict.fromkeys(table for job in self.jobs for table in job.tables):
            if not any(isinstance(source, Resident) for source in table.sources):  # addresses differ by rank
                digest.update(table.places.tobytes() + table.crcs.tobytes())
            digest.update(repr([source.name for source in table.sources]).encode())
        return digest.hexdigest()


@dataclass
class Model:
    """The newest input, which the output takes its names, metadata and side files from."""

    contents: Contents
    weights: WeightSet


def make_plan(
    entries: list[Entry],
    weighing: Weighing,
    model: Model,
    destinations: list[Destination],
    recipes: list[dict[str, Any]],
    options: AverageOptions,
    notes: Notes,
) -> Plan:
    outputs = list(zip(destinations, recipes, strict=True))
    if "bundle" in options:
        bundle = Bundle(model.contents, model.weights, entries, options.get("module"), notes)
        entries, layouts = bundle.entries, [bundle.layout(destination.kind, recipe) for destination, recipe in outputs]
    else:
        entries = output_entries(entries, model, options)
        layouts = [_layout(entries, model, destination, recipe, options, notes) for destination, recipe in outputs]
    return replace(plan_without_files(entries, weighing), destinations=destinations, layouts=layouts)


def output_entries(entries: list[Entry], model: Model, options: AverageOptions) -> list[Entry]:
    raw = model.weights
    if options.get("keys") == "both" and raw.is_average and model.contents.named("raw"):
        raw = model.contents.choose("raw", options.get("module"))
    return named_entries(entries, model.weights, raw, output_dtype(options), options)


def plan_without_files(entries: list[Entry], weighing: Weighing) -> Plan:
    sources = list(dict.fromkeys(file for input in weighing.inputs for file in input.save.files))
    tables = [weighing.inputs[index].table for index in weighing.read]
    # Many trainers never update the statistics of their EMA, so those are not mixed into the raw weights' own.
    stale = weighing.stored is not None and None in weighing.stored and any(weighing.stored)
    jobs = make_jobs(entries, tables, weighing.coefficients[:, weighing.read], stale)
    return Plan(entries, jobs, [], [], sources)


def _layout(
    entries: list[Entry],
    model: Model,
    destination: Destination,
    recipe: dict[str, Any],
    options: AverageOptions,
    notes: Notes,
) -> OutputLayout:
    checkpoint, group = model.contents.checkpoint, model.weights.group
    extras = {name: value for name, value in group.others.items() if name.endswith("_extra_state")}
    kept: dict[str, Any] = {}
    if destination.kind == "torch" and options.get("keys", "plain") == "plain":
        kept = {name: plain(value) for name, value in extras.items() if _is_plain(value)}
    if len(kept) < len(extras):
        notes.warn(f"left out entries that are not tensors, so load with strict=False: {listing(extras.keys() - kept)}")
    if destination.kind == "torch":
        if destination.path.suffix.lower() == ".ckpt" and model.contents.hints.trainer in ("Lightning", "NeMo"):
            notes.note("the output is a plain state dict; --bundle makes one that load_from_checkpoint opens")
        versions = plain(group.versions) if isinstance(group.versions, dict) and _is_plain(group.versions) else {}
        if "keep_prefix" not in options:
            kept, versions = _renamed(kept, model.weights), _renamed(versions, model.weights)
        return torch_layout(entries, kept, versions, recipe)
    metadata = output_metadata(checkpoint.metadata, recipe)
    if destination.kind == "folder":
        module = options.get("module") or (options.get("source") if options.get("source") in checkpoint.parts else None)
        layout = folder_layout(
            entries, checkpoint, module, metadata, recipe, shard_size(options), output_dtype(options)
        )
        written = {number for places in layout.places.values() for number, _ in places}
        if copied := [f.name for n, f in enumerate(layout.files) if n not in written and WEIGHT_SUFFIX.search(f.name)]:
            notes.warn(f"taken from the newest input and not averaged: {listing(copied)}")
        return layout
    if "max_shard_size" in options:
        notes.note("--max-shard-size applies only to a model folder, which is an -o without a suffix")
    layout = OutputLayout()
    add_safetensors(layout, "", entries, all_names(entries), metadata)
    return layout


def _is_plain(value: Any) -> bool:
    try:
        plain(value)
    except ValueError:
        return False
    return True


def _renamed(by_path: dict[Any, Any], weights: WeightSet) -> dict[str, Any]:
    """Drop from module paths the wrapper prefixes that the tensors' names lost."""
    if not weights.wrapped:
        return by_path
    name, stored = next(iter(weights.wrapped.items()))
    leading = unwrapped([stored], ())[0].removesuffix(name)
    paths = unwrapped([f"{path}." for path in by_path], ())
    return {path.removeprefix(leading).rstrip("."): value for path, value in zip(paths, by_path.values(), strict=True)}


def shard_size(options: AverageOptions) -> int:
    given = str(options.get("max_shard_size", "5GB"))
    size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(i?))?B?", given.strip(), re.I)
    if not size or not float(size[1]):
        raise UsageError(f"--max-shard-size {given}: expected a size such as 5GB, 500MB or 2GiB")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** " KMGT".index((size[2] or " ").upper()))
