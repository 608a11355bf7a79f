"""The plan: all that a run will do. `--dry-run` reports it, and the engine carries it out."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from emacli.base.errors import UsageError
from emacli.base.notes import Notes
from emacli.base.spelling import option
from emacli.base.text import listing
from emacli.formats.layout import OutputLayout
from emacli.formats.safetensors import add_safetensors, all_names, output_metadata
from emacli.formats.torch.write import is_plain, plain, torch_layout
from emacli.manifest import Model
from emacli.plan.coefficients import Weighing
from emacli.plan.destinations import Destination
from emacli.plan.jobs import Job, make_jobs
from emacli.plan.keys import named_entries
from emacli.plan.tensors import Entry
from emacli.plan.windows import open_windows
from emacli.settings.parse import Settings
from emacli.storage.sources import Resident, Source


@dataclass(frozen=True)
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
        return [(str(d), layout.size) for d, layout in zip(self.destinations, self.layouts, strict=True)]

    @property
    def gpus(self) -> list[str]:
        """Those that hold inputs, in the inputs' order."""
        devices = dict.fromkeys(source.device for source in self._read_from if isinstance(source, Resident))
        return [device for device in devices if device != "cpu"]

    @property
    def is_in_memory(self) -> bool:
        return all(isinstance(source, Resident) for source in self._read_from)

    @cached_property
    def _read_from(self) -> list[Source]:
        return [source for job in self.jobs for table in job.tables for source in table.sources]

    def reweighed(self, weighing: Weighing) -> "Plan":
        """Of a plan that sums every input: the same, with only the inputs that this weighing reads."""
        matrices = dict(zip(("average", "statistic"), weighing.applied, strict=True))
        jobs = [
            job if job.action == "copy" else job.reweighed(weighing.read, matrices[job.action]) for job in self.jobs
        ]
        return replace(self, jobs=jobs)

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


def make_plan(
    entries: list[Entry],
    weighing: Weighing,
    model: Model,
    destinations: list[Destination],
    recipes: Iterable[dict[str, Any]],
    settings: Settings,
    notes: Notes,
) -> Plan:
    """The destinations are all of one kind."""
    kind = destinations[0].kind
    if settings.writing.bundle:
        from emacli.plan.bundle import Bundle

        bundle = Bundle(model, entries, notes)
        entries, layouts = bundle.entries, [bundle.layout(kind, recipe) for recipe in recipes]
    elif settings.writing.format == "dcp":
        from emacli.plan.dcp import Dcp

        dcp = Dcp(model, entries, settings, notes)
        entries, layouts = dcp.entries, list(map(dcp.layout, recipes))
    elif kind in ("zip", "nemo"):
        raise UsageError(
            f"{option('output')}: only a {option('bundle', True)} of a .{kind} is a .{kind}. Use .safetensors or .pt"
        )
    elif kind == "folder":
        from emacli.plan.folder import Folder

        folder = Folder(model, named_entries(entries, model, settings), settings, notes)
        entries, layouts = folder.entries, list(map(folder.layout, recipes))
    else:
        entries = named_entries(entries, model, settings)
        layouts = [_file_layout(entries, model, kind == "torch", recipe, settings, notes) for recipe in recipes]
    if model.needs_bundle and not settings.writing.bundle:
        notes.note(f"the output holds only weights; --bundle makes one that {model.trainer}'s own loader opens")
    if model.weights.extras and kind != "torch" and not (settings.writing.bundle or settings.writing.format):
        notes.warn(f"left out entries that are not tensors, so load with strict=False: {listing(model.weights.extras)}")
    return replace(plan_without_files(entries, weighing), destinations=destinations, layouts=layouts)


def plan_without_files(entries: list[Entry], weighing: Weighing) -> Plan:
    sources = list(dict.fromkeys(file for input in weighing.inputs for file in input.files))
    tables = [weighing.inputs[index].table for index in weighing.read]
    open_windows(entries, tables)
    jobs = make_jobs(entries, tables, *weighing.applied)
    return Plan(entries, jobs, [], [], sources)


def _file_layout(
    entries: list[Entry], model: Model, as_torch: bool, recipe: dict[str, Any], settings: Settings, notes: Notes
) -> OutputLayout:
    weights, writing = model.weights, settings.writing
    if writing.shard_size:
        notes.note("--max-shard-size applies only to a model folder, which is an -o without a suffix")
    if not as_torch:
        layout = OutputLayout()
        add_safetensors(layout, "", entries, all_names(entries), output_metadata(model.checkpoint.metadata, recipe))
        return layout
    kept = {name: plain(value) for name, value in weights.extras.items() if writing.keys == "plain" and is_plain(value)}
    if lost := weights.extras.keys() - kept:
        notes.warn(f"left out entries that are not tensors, so load with strict=False: {listing(sorted(lost))}")
    versions = plain(weights.versions) if isinstance(weights.versions, dict) and is_plain(weights.versions) else {}
    if not writing.keep_prefix:
        kept, versions = weights.without_wrappers(kept), weights.without_wrappers(versions)
    return torch_layout(entries, kept, versions, recipe)
