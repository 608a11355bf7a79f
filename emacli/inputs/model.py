"""Gathers what an output takes from the newest save besides its values."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from emacli.base.errors import EmacliError
from emacli.base.spelling import option
from emacli.base.text import listing
from emacli.formats import huggingface
from emacli.formats.marker import MARKER
from emacli.inputs.reader import Reader
from emacli.manifest import Model, WeightSet
from emacli.outputs.companions import all_others, path_in_output, placed
from emacli.outputs.configs import SideFiles
from emacli.outputs.side_files import needed_files
from emacli.recognise.description import Description, in_module
from emacli.recognise.explanation import NAME, STRUCTURE, Exclusion, Explanation
from emacli.recognise.members import Member
from emacli.recognise.parts import Part
from emacli.recognise.state_dicts import network_at
from emacli.recognise.weight_sets import NOT_STARTED
from emacli.recognise.words import WORDS
from emacli.storage.places import Place
from emacli.tensors.records import Tensor, entries


def model_of(
    member: Member, name: str, companions: Sequence[str], side_files: SideFiles, reader: Reader, shared: Explanation
) -> Model:
    """`name` is the snapshot's set, and `companions` are the locations of the networks that are averaged along."""
    description, reading, purpose = reader.description(member), reader.settings.reading, reader.purpose
    explanation = Explanation(
        shared.notes, list(description.explanation.decisions), list(description.explanation.left_out)
    )
    for warning in description.explanation.notes.warnings:
        shared.notes.warn(warning)
    weights = WeightSet("raw", ".", {})
    if member.has_lead:
        weights = reader.chosen(description, name if description.named(name) else reader.source)
    save = description.save
    lead = save.components.get(reading.module or weights.location) or save.part_at(weights.path)
    lead = lead if member.has_lead else None
    others = all_others(description, weights if member.has_lead else None, keeps_copies=purpose == "bundle")
    others = [other for other in others if other.location not in companions]
    _name_the_rest(description, others, reader, explanation)
    has_raw = weights.is_average and reader.settings.writing.keys == "both" and description.named("raw")
    model = Model(
        checkpoint=description.checkpoint,
        weights=weights,
        sets=tuple(description.sets),
        raw=reader.chosen(description, "raw") if has_raw else None,
        trainer=description.traits.trainer,
        needs_bundle=description.traits.needs_bundle,
        slots=tuple(_slots(description, weights, reader, explanation))
        if purpose == "bundle" and member.has_lead
        else (),
        part=next((name for name, part in save.parts.items() if part is lead and save.is_nested), None),
        companions=tuple(placed(description, location, lead, purpose == "bundle") for location in companions),
        model_file=lead.place if lead and lead.is_standard and (not reading.module or save.components) else None,
        components={} if lead else {key: part.place for key, part in save.components.items()},
    )
    if purpose == "bundle":
        if lead and lead.is_standard and reader.source in (None, "raw") and not reading.module:
            _refuse_stale_shards(description, lead, others)
        copies = reader.copies(description, weights if member.has_lead else None)
        model = replace(model, copies=tuple(copies.targets(model.all_slots)), earlier_outputs=tuple(save.outputs))
    if purpose == "folder":
        # A container with nothing to average, such as an empty table of statistics, may still be needed.
        idle = [part for key, part in save.parts.items() if key not in save.components and _has_no_floats(part)]
        verbatim = {path_in_output(p, lead): p.place for p in idle if p.checkpoint.format == "safetensors"}
        if reader.settings.writing.format:
            model = _for_dcp(model, lead, reading.module)
        if side_files.folder or not reader.settings.writing.format:
            files = _side_files(model, description, side_files, verbatim | model.side_files, explanation)
            model = replace(model, side_files=verbatim | model.side_files | files)
    return replace(model, decisions=tuple(explanation.decisions), left_out=tuple(explanation.left_out))


def _refuse_stale_shards(description: Description, export: Part, unaveraged: list[WeightSet]) -> None:
    for part in (description.save.part_at(weights.path) for weights in unaveraged):
        if part and part.place.is_folder:
            raise EmacliError(
                f"{part.place}: training resumes from these weights, but {option('bundle', True)} would put the "
                f"average only into {export.place}, as the saves are not all laid out alike. "
                "Move that export out of the save"
            )


def _for_dcp(model: Model, lead: Part | None, module: str | None) -> Model:
    """Megatron-Core's loader also wants two small files, and each rank's share of the layers' extra state."""
    beside = lead.place.children if lead and lead.place.is_folder else {}
    if not lead or not all(name in beside for name in WORDS["dcp_file"]):
        return model
    shares = {name: data for name, data in entries(lead.checkpoint.tree).items() if "_extra_state/shard_" in str(name)}
    weights = replace(model.weights, extras=model.weights.extras | (in_module(shares, module) if module else shares))
    return replace(model, weights=weights, side_files={name: beside[name] for name in WORDS["dcp_file"]})


def _has_no_floats(part: Part) -> bool:
    return not any(isinstance(t, Tensor) and t.dtype.averages for t in entries(part.checkpoint.tree).values())


def _name_the_rest(description: Description, others: list[WeightSet], reader: Reader, explanation: Explanation) -> None:
    is_picked = reader.settings.reading.module or reader.source not in (None, "raw", "ema")
    if is_picked:
        exclusion = Exclusion("not the weights that were asked for", STRUCTURE, tell="nobody")
    elif reader.purpose == "file":
        exclusion = Exclusion("a file holds one network, and a folder or --bundle holds them all", STRUCTURE)
    else:
        reason = "not averaged, as only raw weights that every save has in the same shapes can be"
        exclusion = Exclusion(reason, STRUCTURE, tell="warning")
    parts = [description.save.part_at(other.path) if len(other.path) == 1 else None for other in others]
    names = [
        part.place.path if part and description.save.is_nested else f"{description.place}: {other.location}"
        for other, part in zip(others, parts, strict=True)
    ]
    explanation.leave_out(names, exclusion)


def _slots(
    description: Description, weights: WeightSet, reader: Reader, explanation: Explanation
) -> Iterator[WeightSet]:
    """The EMA if there is one, or else the weights themselves, and then every copy of that."""
    module, slot = reader.settings.reading.module, weights
    averages = (other for other in description.sets if other.is_average and other.shadows == weights.location)
    ema = description.named("ema") if weights.name == "raw" else next(averages, None)
    if ema and not weights.is_average:
        if ema.problem == NOT_STARTED:
            explanation.notes.warn("the checkpoint's EMA has not started, so its trainer will overwrite it on resuming")
            description.sets[description.sets.index(ema)] = replace(ema, problem=None)
        slot = description.choose(ema.name, module)
    yield slot
    for path in description.traits.mirrors if slot.name == "ema" else ():
        where = ".".join([*map(str, path), *filter(None, [module])])
        yield from filter(None, [network_at(description.place.path, description.checkpoint.tree, where)])


def _side_files(
    model: Model, description: Description, sources: SideFiles, verbatim: dict[str, Place], explanation: Explanation
) -> dict[str, Place]:
    folder, kept = sources.folder, verbatim | sources.settings
    subfolders = {*model.components, *(companion.folder.rstrip("/") for companion in model.companions)}
    found = list(needed_files(folder, subfolders)) if folder else []
    if folder is None and model.components:
        found = [
            item for name, file in model.components.items() for item in needed_files(file.parent, set(), name + "/")
        ]
    accounted = {item.subject for item in explanation.left_out} | {file.name for file in description.checkpoint.files}
    behind = [
        name
        for name, place, is_needed in found
        if not is_needed and name != MARKER and name not in kept
        if not any(path == place.path or path.startswith(place.path + "/") for path in accounted)
        if not huggingface.SHARD_NAME.fullmatch(place.name)
    ]
    explanation.leave_out(
        behind, Exclusion("the model's loader does not need it", NAME, is_weights=False, tell="nobody")
    )
    if behind:
        explanation.notes.note(f"left behind, as the model's loader does not need them: {listing(behind, 12)}")
    if sources.settings:
        explanation.notes.note(f"kept the settings that every save holds alike: {listing(sources.settings, 12)}")
    elif not found:
        explanation.notes.note("no config lies beside the inputs' weights, so the output folder has none")
    return sources.settings | {name: place for name, place, is_needed in found if is_needed}
