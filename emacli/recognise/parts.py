"""Opens a save: one container, or a folder of them. Each of those is a part, or is left out for a reason."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from emacli.base.errors import DamagedError, EmacliError, NoWeightsError, UnfinishedError
from emacli.formats import huggingface
from emacli.formats.containers import folder_reader, read_container
from emacli.formats.deepspeed import UNIVERSAL
from emacli.formats.files import stem
from emacli.formats.marker import MARKER
from emacli.formats.sidecars import read_mapping
from emacli.recognise import words
from emacli.recognise.explanation import NAME, SIGNATURE, STRUCTURE, Exclusion, Explanation
from emacli.recognise.filenames import is_state_name, read_name
from emacli.recognise.folders import Folders, has_container_bytes, is_named_as_a_save
from emacli.storage.places import Place
from emacli.tensors.records import Checkpoint, entries

TRAINING_STATE = Exclusion("training state, by its name", NAME, is_weights=False, tell="nobody")
_VARIANT = Exclusion("the same weights in another format or precision", SIGNATURE, is_weights=False, tell="nobody")
_EMPTY = Exclusion("it holds no weights", STRUCTURE, is_weights=False, tell="nobody")
_EARLIER = Exclusion("an earlier emacli output", STRUCTURE, is_weights=False, tell="nobody")
_FORMATS = {"CKPT.yaml": "speechbrain", "random_states_0.pkl": "accelerate", "model_index.json": "diffusers"}


@dataclass(frozen=True, eq=False)
class Part:
    relative: str  # its path in the save
    checkpoint: Checkpoint

    @property
    def place(self) -> Place:
        return self.checkpoint.place

    @property
    def is_standard(self) -> bool:
        """Whether `from_pretrained` finds it by its name."""
        return huggingface.STANDARD_NAME.fullmatch(self.place.name) is not None


@dataclass(eq=False)
class Save:
    checkpoint: Checkpoint  # with several parts, its tree has an entry for each
    parts: dict[str, Part]
    is_nested: bool = False
    components: dict[str, Part] = field(default_factory=dict)  # a pipeline's, which are joined into one state dict
    copies: list[Place] = field(default_factory=list)  # of the weights, for a bundle to rewrite
    states: list[Place] = field(default_factory=list)  # training state, where a bundle looks for master weights
    outputs: list[Place] = field(default_factory=list)  # folders that emacli wrote into it, which are no part of it

    @property
    def is_standard_file(self) -> bool:
        return not self.checkpoint.place.is_folder and next(iter(self.parts.values())).is_standard

    @property
    def roots(self) -> list[tuple[tuple[Any, ...], Any]]:
        """Each saved object, and its path in the tree."""
        if not self.is_nested:
            return [((), self.checkpoint.tree)]
        return [((name,), part.checkpoint.tree) for name, part in self.parts.items() if name not in self.components]

    def part_at(self, path: tuple[Any, ...]) -> Part | None:
        return (self.parts.get(path[0]) if path else None) if self.is_nested else next(iter(self.parts.values()))


def open_save(place: Place, folders: Folders, explanation: Explanation) -> Save:
    if not place.is_folder:
        checkpoint = read_container(place)
        return Save(replace(checkpoint, place=place), {"": Part(place.name, checkpoint)})
    wanted, copies, states = _wanted(place, folders, explanation)
    outputs = _earlier_outputs(place, wanted)
    explanation.leave_out(outputs.values(), _EARLIER)
    parts: dict[str, Part] = {}
    for relative, inner in wanted.items():
        if relative.partition("/")[0] not in outputs and (found := _read_part(inner, place, explanation)) is not None:
            name = _part_name(relative, place)
            parts[relative if name in parts else name] = Part(relative, found)
    if not parts:
        raise UnfinishedError(f"{place}: unfinished: it holds training state, but no model")
    _check_components(place, parts)
    save = _joined(place, parts)
    save.copies, save.states, save.outputs = copies, states, [*outputs.values()]
    if MARKER in place.children:
        save.checkpoint.recipe = read_mapping(place.children[MARKER]).get("recipe")
    return save


def _containers(folder: Place, prefix: str, folders: Folders) -> Iterator[tuple[str, Place, Exclusion | None, bool]]:
    """Each container below a folder, the reason not to open it if there is one, and whether it is a copy."""
    is_container, preferred = folder_reader(folder) is not None, huggingface.model_file(folder)
    if is_container:
        yield prefix.rstrip("/"), folder, None, False
    # Standard names come first, so that they keep the plain name when two files share a stem.
    for place in sorted(folders.holders(folder), key=lambda place: place is not preferred):
        found = folders.catalogue.rule_for(place)
        is_own = is_container and (not place.is_folder or place.name == UNIVERSAL)
        is_export = is_own and place is preferred
        if (is_own and not is_export) or (place.is_folder and is_named_as_a_save(place) and not found):
            continue  # a container's own files, or the saves beside a run's final model
        if is_export:
            yield prefix + place.name, place, _VARIANT, True
        elif found and (preferred or not found[1].is_copy):
            exclusion = Exclusion(found[1].reason, SIGNATURE, is_weights=False, tell="nobody")
            yield prefix + place.name, place, exclusion, found[1].is_copy
        elif is_state_name(place.name):
            yield prefix + place.name, place, TRAINING_STATE, False
        elif place.is_folder:
            yield from _containers(place, f"{prefix}{place.name}/", folders)
        else:
            is_variant = _is_variant(place, folder)
            yield prefix + place.name, place, _VARIANT if is_variant else None, is_variant


def _is_variant(place: Place, folder: Place) -> bool:
    standard = huggingface.STANDARD_NAME.fullmatch(place.name)
    return standard is not None and place is not huggingface.model_file(folder, huggingface.STANDARD_STEMS[standard[1]])


def _wanted(
    folder: Place, folders: Folders, explanation: Explanation
) -> tuple[dict[str, Place], list[Place], list[Place]]:
    """The parts, the copies of their weights, and the training state."""
    found = list(_containers(folder, "", folders))
    if not found:
        raise NoWeightsError(f"{folder}: no checkpoint in this folder")
    if all(exclusion for _, _, exclusion, _ in found):  # a name is weak evidence, so look inside after all
        return {relative: p for relative, p, _, _ in found if not p.is_folder or folder_reader(p)}, [], []
    explanation.sift([place for _, place, _, _ in found], [(place, why) for _, place, why, _ in found if why])
    wanted = {relative: place for relative, place, exclusion, _ in found if not exclusion}
    states = [place for _, place, exclusion, _ in found if exclusion is TRAINING_STATE]
    return wanted, [place for _, place, _, is_copy in found if is_copy], states


def _earlier_outputs(folder: Place, wanted: dict[str, Place]) -> dict[str, Place]:
    """Subfolders that emacli wrote beside the trainer's weights. Among a pipeline's components, they are components."""
    tops = {relative.partition("/")[0] for relative in wanted}
    marked = {
        name: own for name, own in folder.children.items() if name in tops and own.is_folder and MARKER in own.children
    }
    others = (relative for relative in wanted if relative.partition("/")[0] not in marked)
    is_pipeline = all("/" in own and huggingface.STANDARD_NAME.fullmatch(wanted[own].name) for own in others)
    return {} if is_pipeline or "model_index.json" in folder.children else marked


def _read_part(place: Place, folder: Place, explanation: Explanation) -> Checkpoint | None:
    try:
        checkpoint = read_container(place)
    except NoWeightsError:
        explanation.leave_out([place], _EMPTY)
        return None
    except EmacliError as error:
        is_tiny = not place.is_folder and not place.name.endswith(".json") and 0 < place.open().size < 256
        if is_tiny and not has_container_bytes(place):
            return None  # a counter, as text
        is_needed = huggingface.STANDARD_NAME.fullmatch(place.name) or words.is_average_name(place.name)
        if is_needed or not (huggingface.model_file(folder) or words.has(place.name, "training_state")):
            raise
        explanation.leave_out([place], Exclusion(f"it cannot be read ({error})", STRUCTURE, tell="warning"))
        return None
    is_own = place is folder or MARKER in folder.children or huggingface.STANDARD_NAME.fullmatch(place.name)
    if checkpoint.recipe and not is_own:
        explanation.leave_out([place], _EARLIER)
        return None
    return checkpoint


def _part_name(relative: str, folder: Place) -> str:
    """`unet` for `unet/diffusion_pytorch_model.safetensors`, and `model` for `step_15/model_15.pt`."""
    parent, _, name = relative.rpartition("/")
    standard = huggingface.STANDARD_NAME.fullmatch(name)
    if standard and standard[1] not in huggingface.ADAPTER_STEMS:
        return parent or "model"
    name = re.sub(r"\.(safetensors|bin)\.index|\.json$", "", stem(name))
    name = re.sub(r"pytorch_model_fsdp(_0)?", "model", name)
    for counter in read_name(folder.name).counters:
        if counter > 9:  # smaller ones may number the networks
            name = re.sub(rf"[-_]?(?<!\d)0*{counter:.0f}(?!\d)", "", name)
    return "/".join(filter(None, [parent, name])) or "model"


def _check_components(folder: Place, parts: dict[str, Part]) -> None:
    if any(part.is_standard and part.relative.count("/") == 1 for part in parts.values()):
        is_pipeline = huggingface.model_file(folder) is None
        for sub in folder.children.values() if is_pipeline else ():
            if sub.is_folder and list(sub.children) == ["config.json"]:
                raise DamagedError(f"{sub}: a component with a config.json, but no weights")


def _joined(place: Place, parts: dict[str, Part]) -> Save:
    (first_name, first), *others = parts.items()
    kind = next((kind for marker, kind in _FORMATS.items() if marker in place.children), None)
    if not others and not words.is_average_name(first_name) and "model_index.json" not in place.children:
        return Save(replace(first.checkpoint, place=place, format=kind or first.checkpoint.format), parts)
    components = _components(place, parts)
    tree = {name: part.checkpoint.tree for name, part in parts.items() if name not in components}
    tree |= {f"{name}.{k}": v for name, part in components.items() for k, v in entries(part.checkpoint.tree).items()}
    is_diffusers = all(part.is_standard and "/" in part.relative for part in parts.values())
    kind = kind or ("diffusers" if is_diffusers else "folder")
    files = [file for part in parts.values() for file in part.checkpoint.files]
    inert = {name for part in parts.values() for name in part.checkpoint.inert}
    return Save(Checkpoint(place, kind, tree, files, first.checkpoint.metadata, inert=inert), parts, True, components)


def _components(place: Place, parts: dict[str, Part]) -> dict[str, Part]:
    """Models in subfolders are one pipeline if it has an index, or if none of them is the main one."""
    below = {
        name: part for name, part in parts.items() if part.is_standard and part.relative == f"{name}/{part.place.name}"
    }
    below = {name: part for name, part in below.items() if "/" not in name}
    models = [name for name in below if not words.is_average_name(name) and not words.has(name, "auxiliary")]
    is_pipeline = "model_index.json" in place.children or (len(models) > 1 and not huggingface.model_file(place))
    return below if is_pipeline else {}
