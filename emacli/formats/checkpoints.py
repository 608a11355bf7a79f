"""Opens any checkpoint, file or folder, and tells checkpoint folders from run folders."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from emacli.errors import DamagedError, EmacliError, NoWeightsError, UnfinishedError
from emacli.formats import huggingface
from emacli.formats.dcp import is_dcp, read_dcp
from emacli.formats.deepspeed import is_deepspeed, read_deepspeed
from emacli.formats.files import TENSOR_PARALLEL, WEIGHT_SUFFIX, read_file, stem
from emacli.formats.pieces import is_dtensor, join_ranks
from emacli.formats.sidecars import parse_mapping, read_mapping, read_small
from emacli.records import Checkpoint, entries
from emacli.storage.places import Held, Place

MANIFEST = "emacli.json"  # marks a folder as emacli's, with its recipe and files
TRAINING_STATE = re.compile(
    r"(.*[-_.])?(opt(?=[-_.]?\d|\.)|optim|optimizers?|(lr_)?scheduler|(grad_)?scaler|sampler|rng_state|random_states"
    r"|training_args|dataloader(-\w+)?|dl_state_dict|extra_state)([-_.]?\d+|_state(_dict)?|_world_size.*)*\.[a-z.]+",
    re.I,
)
MODEL_STEMS = ("model", "pytorch_model", "weights", "state_dict", "checkpoint", "ckpt", "net", "network")
# Folders with one entry per saved object, and the file that shows which trainer wrote them.
OBJECT_FOLDERS = {"CKPT.yaml": "speechbrain", "random_states_0.pkl": "accelerate", "optimizer.bin": "accelerate"}
SIDECARS = {
    "trainer_state.json": "trainer_state",
    "adapter_config.json": "adapter",
    "config.json": "config",
    "CKPT.yaml": "metrics",
    "metrics.json": "metrics",
    "meta.json": "metrics",
    "metadata.json": "metrics",
}
SAVE_FOLDER = re.compile(r"(checkpoint|ckpt|global_step|step|iter|epoch)[-_=]?\d+|CKPT\+.*", re.I)
_RANK_FILE = re.compile(r"model_(world_size_\d+_rank_)?\d+\.pt")
_PER_RANK = re.compile(r"(mp|tp)_rank_\d+(_pp_rank)?(_\d+)?|consolidated\.0*[1-9]\d*\.pth|.*-model_part-1\b.*")
_ORBAX = {"_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"}

Reader = Callable[[Place], Checkpoint]


@contextmanager
def interpreting(place: Place) -> Iterator[None]:
    """Code that indexes into saved metadata meets whatever the file says it is. Make that a refusal."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise DamagedError(f"{place}: its metadata is not laid out as its format requires ({error!r})") from error
    except (RecursionError, MemoryError):
        raise EmacliError(f"{place}: its metadata is nested too deeply or too large to describe") from None


def read_checkpoint(place: Place) -> Checkpoint:
    with interpreting(place):
        if isinstance(place, Held):
            from emacli.formats.live import read_held

            return read_held(place)
        checkpoint = _read_folder(place) if place.is_folder else _read_single(place)
    checkpoint.place = place
    return checkpoint


def is_weight_file(place: Place) -> bool:
    name = place.name
    named = WEIGHT_SUFFIX.search(name) and not name.startswith(".") and not TRAINING_STATE.fullmatch(name)
    return bool(named) and not place.is_folder


def subfolders(folder: Place) -> list[Place]:
    return [place for name, place in folder.children.items() if not name.startswith(".") and place.is_folder]


def is_checkpoint_folder(folder: Place) -> bool:
    return _folder_reader(folder) is not None


def has_number(name: str) -> bool:
    return re.search(r"\d", name) is not None


def _read_single(place: Place) -> Checkpoint:
    name = place.name
    if name.endswith(".distcp") or name == ".metadata":
        raise EmacliError(f"{place}: only one shard of a distributed checkpoint. Name its folder instead")
    rank_zero = re.search(r"(?<=consolidated\.)00|(?<=mp_rank_)00|(?<=model_part-)0", name)
    second = rank_zero and f"{name[: rank_zero.end() - 1]}1{name[rank_zero.end() :]}"
    if _PER_RANK.fullmatch(name) or (second and place.beside(second)) or _has_sibling_rank(place.parent):
        raise EmacliError(f"{place}: one of several {TENSOR_PARALLEL}")
    if huggingface.STANDARD_NAME.fullmatch(name) or name.endswith(".index.json"):
        checkpoint = huggingface.read_model(place)
        _read_sidecars(checkpoint, place.beside)
    else:
        checkpoint = read_file(place)
        if sidecar := place.beside(stem(name) + ".json"):
            checkpoint.beside["metrics"] = read_mapping(sidecar)
    huggingface.refuse_part(checkpoint)
    return checkpoint


def _has_sibling_rank(folder: Place) -> bool:
    rank = re.fullmatch(r"((?:mp|tp)_rank_)(\d+)(.*)", folder.name)
    return bool(rank and (int(rank[2]) or rank[3] or folder.beside(f"{rank[1]}{rank[2][:-1]}1")))


def _read_folder(folder: Place) -> Checkpoint:
    reader = _folder_reader(folder)
    if reader is None:
        raise NoWeightsError(f"{folder}: not a checkpoint folder: it holds no model under a name that emacli knows")
    checkpoint = reader(folder)
    _read_sidecars(checkpoint, folder.children.get)
    if MANIFEST in folder.children:
        checkpoint.recipe = read_mapping(folder.children[MANIFEST]).get("recipe")
    return checkpoint


def _read_sidecars(checkpoint: Checkpoint, find: Callable[[str], Place | None]) -> None:
    for name, role in SIDECARS.items():
        if place := find(name):
            checkpoint.beside[role] = checkpoint.beside.get(role, {}) | read_mapping(place)


def _folder_reader(folder: Place) -> Reader | None:
    """The reader for a folder that is one checkpoint. None for a run of them, or anything else."""
    names = folder.children
    if _ORBAX & names.keys():
        return _refusal("an Orbax (JAX) checkpoint, which emacli does not read. Export it to safetensors first")
    if any(map(_PER_RANK.fullmatch, names)) and not huggingface.model_file(folder):
        return _refusal(f"it holds {TENSOR_PARALLEL}") if list(names) != ["mp_rank_00"] else _read_only_rank
    if is_dcp(folder):
        return read_dcp
    if is_deepspeed(folder):
        return read_deepspeed
    if any(map(_RANK_FILE.fullmatch, names)) and ("metadata.pkl" in names or any("_rank_" in n for n in names)):
        return _read_ranks
    numbered = [sub for sub in subfolders(folder) if _is_numbered_checkpoint(sub)]
    zero = [sub for sub in numbered if is_deepspeed(sub)]
    if len(numbered) == len(zero) == 1 and "trainer_state.json" in names:  # the Trainer, under DeepSpeed
        return _read_model if huggingface.model_file(folder) else lambda _: read_deepspeed(zero[0])
    if numbered:
        return None
    if "model_index.json" in names:
        return _read_components
    if OBJECT_FOLDERS.keys() & names.keys() or "pytorch_model_fsdp_0" in names:
        return _read_objects
    others = [
        stem(name)
        for name, place in names.items()
        if is_weight_file(place) and not huggingface.STANDARD_NAME.fullmatch(name)
        and not huggingface.SHARD_NAME.fullmatch(name)
    ]  # fmt: skip
    # A folder that is named or marked as one save may hold numbered extras, but not a series of them.
    is_save = SAVE_FOLDER.fullmatch(folder.name) or "trainer_state.json" in names
    is_save = is_save and len({re.sub(r"\d+", "", name) for name in others}) == len(others)
    if not is_save and any(
        re.search(r"\d|best|last|latest", name) and "custom_checkpoint" not in name for name in others
    ):
        return None
    if huggingface.model_file(folder):
        return (
            _read_objects if any("ema" in name.lower() for name in others) and has_number(folder.name) else _read_model
        )
    if huggingface.shard_files(folder):
        return huggingface.read_pieces
    if has_number(folder.name) and (len(others) == 1 or set(MODEL_STEMS) & set(others) or (is_save and others)):
        return _read_objects
    components = [sub.name for sub in subfolders(folder) if huggingface.model_file(sub)]
    is_model = has_number(folder.name) or any(name.endswith("_ema") for name in components)
    return _read_components if components and is_model and not others else None


def _is_numbered_checkpoint(folder: Place) -> bool:
    # Components carry numbers too: text_encoder_2, unet_ema2, 1_Pooling, pytorch_model_fsdp_0.
    component = re.fullmatch(r"(text_encoder|tokenizer|transformer|\w*ema|\w+_fsdp|optimizer)_?\d|\d_\w+", folder.name)
    return has_number(folder.name) and not component and is_checkpoint_folder(folder)


def _refusal(reason: str) -> Reader:
    def refuse(folder: Place) -> Checkpoint:
        raise EmacliError(f"{folder}: {reason}")

    return refuse


def _read_only_rank(folder: Place) -> Checkpoint:
    return _read_objects(folder.children["mp_rank_00"])


def _read_model(folder: Place) -> Checkpoint:
    place = huggingface.model_file(folder)
    assert place
    checkpoint = huggingface.read_model(place)
    if huggingface.PIECES_KEY in checkpoint.metadata:
        return huggingface.read_pieces(folder)
    return checkpoint


def _read_ranks(folder: Place) -> Checkpoint:
    """One `torch.save` of DTensors per rank."""
    ranks = [read_file(place) for name, place in folder.children.items() if _RANK_FILE.fullmatch(name)]
    if len(ranks) > 1 and not any(is_dtensor(value) for value in entries(ranks[0].tree).values()):
        raise EmacliError(f"{folder}: it holds {TENSOR_PARALLEL}")
    tree = join_ranks(folder.path, "", [rank.tree for rank in ranks])
    return Checkpoint(folder, "per-rank DTensors", tree, [file for rank in ranks for file in rank.files])


def _absorb(whole: Checkpoint, name: str, part: Checkpoint) -> None:
    whole.tree[name] = part.tree
    whole.files += part.files
    whole.inert |= part.inert


def _read_components(folder: Place) -> Checkpoint:
    """A diffusers pipeline, or a trainer's `unet/` beside `unet_ema/`."""
    checkpoint = Checkpoint(folder, "diffusers", {}, [])
    for sub in subfolders(folder):
        if huggingface.model_file(sub) or huggingface.shard_files(sub):
            part = _read_folder(sub)
            _absorb(checkpoint, sub.name, part)
            checkpoint.beside[sub.name] = part.beside.get("config", {})
            checkpoint.parts[sub.name] = part.model_file or sub.child("model.safetensors")
        elif "config.json" in sub.children:
            raise DamagedError(f"{sub}: a component with a config.json, but no weights")
    models = [name for name in checkpoint.parts if not re.search(r"_ema\d*$", name)] or list(checkpoint.parts)
    if len(models) == 1 and "model_index.json" not in folder.children:
        checkpoint.model_file, checkpoint.parts = checkpoint.parts[models[0]], {}
    else:
        checkpoint.tree = {f"{name}.{k}": v for name, tree in checkpoint.tree.items() for k, v in entries(tree).items()}
    return checkpoint


def _read_objects(folder: Place) -> Checkpoint:
    """A folder with an entry per saved object, as accelerate, SpeechBrain and home-made trainers write."""
    kind = next((kind for marker, kind in OBJECT_FOLDERS.items() if marker in folder.children), "folder")
    checkpoint = Checkpoint(folder, kind, {}, [], model_file=huggingface.model_file(folder))
    if checkpoint.model_file:
        model = huggingface.read_model(checkpoint.model_file)
        checkpoint.metadata = model.metadata
        _absorb(checkpoint, "model", model)
    for name, place in folder.children.items():
        if name in ("counter.ckpt", "brain.ckpt"):  # SpeechBrain's epoch and step, as text
            text = read_small(place)
            facts = parse_mapping(b"epoch: " + text if name == "counter.ckpt" else text, place.path, as_yaml=True)
            checkpoint.beside["metrics"] = checkpoint.beside.get("metrics", {}) | facts
            checkpoint.beside["metrics"].pop("step", None)  # the step within the epoch
        elif fsdp := re.fullmatch(r"pytorch_model_fsdp_(\d+)", name):
            part = read_dcp(place)
            part.tree = part.tree.get("model", part.tree)
            _absorb(checkpoint, "model" if fsdp[1] == "0" else f"model_{fsdp[1]}", part)
        elif place.is_folder and huggingface.model_file(place):
            _absorb(checkpoint, name, _read_model(place))
        elif is_weight_file(place) and not any(
            pattern.fullmatch(name) for pattern in (huggingface.STANDARD_NAME, huggingface.SHARD_NAME)
        ):
            if kind == "speechbrain" and place.open().size < 256:
                continue  # another counter, as text
            with suppress(NoWeightsError):
                if (part := read_file(place)).recipe is None or MANIFEST in folder.children:  # not an earlier result
                    _absorb(checkpoint, stem(name), part)
    if not checkpoint.tree:
        raise UnfinishedError(f"{folder}: unfinished: it holds training state, but no model")
    checkpoint.main = next((name for name in (*MODEL_STEMS, "unet") if name in checkpoint.tree), None)
    return checkpoint
