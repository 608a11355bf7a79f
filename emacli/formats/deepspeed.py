"""DeepSpeed folders: the float32 master weights, from each rank's flat vectors or a universal checkpoint's files."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from emacli.base.errors import DamagedError, EmacliError
from emacli.base.spelling import option
from emacli.base.text import natural_key
from emacli.formats.files import TENSOR_PARALLEL, read_file
from emacli.formats.torch.builders import check_shape
from emacli.storage.places import Place
from emacli.tensors.records import Checkpoint, Inert, Piece, Shape, Sharded, Tensor, Weight, byte_count, lookup

UNIVERSAL = "zero"  # the subfolder that has a folder for each parameter
_EXPERT_FILE = re.compile(r"(layer_\d+_)?expert_\d+_mp_rank_\d+_model_states\.pt")
_EXPERT_NAME = re.compile(r"(.*\.deepspeed_experts\.)(\d+)(\..*)")

Read = Callable[[Place], Any]


def is_deepspeed(folder: Place) -> bool:
    return any(name.endswith(("_model_states.pt", "_optim_states.pt")) for name in folder.children)


def read_deepspeed(folder: Place) -> Checkpoint:
    if any("mp_rank_00" not in place.name for place in _files(folder, "_states.pt")):
        raise EmacliError(f"{folder}: it holds {TENSOR_PARALLEL}")
    models, experts = _model_files(folder)
    if not models:
        raise DamagedError(f"{folder}: it has optimizer states or experts, but no mp_rank_00_model_states.pt")
    checkpoint = read_file(models[0])
    checkpoint.place, checkpoint.format, model = folder, "deepspeed", checkpoint.tree

    def read(place: Place) -> Any:
        rank = read_file(place)
        checkpoint.files += rank.files
        return rank.tree

    if lookup(model, "ds_autoep_layers"):
        raise EmacliError(
            f"{folder}: a DeepSpeed AutoEP save, whose experts emacli does not join. Export each as a whole model first"
        )
    counts = lookup(model, "num_experts") or 0  # of each layer; early versions had one file for all layers
    if (wanted := sum(counts) if isinstance(counts, list) else counts) > len(experts):
        raise DamagedError(f"{folder}: a DeepSpeed MoE save of {wanted} experts, but {len(experts)} have their file")
    if experts:
        stored = {name: tensor for place in experts for name, tensor in read(place).items()}
        checkpoint.tree = model = {**model, "module": {**model["module"], **stored}}
    # Without ZeRO, the experts' optimizer has files of its own, which hold no partitions.
    ranks = [place for place in _files(folder, "_optim_states.pt") if not place.name.startswith("expp_rank")]
    if ranks:
        weights = _partitioned(folder, model, [read(place)["optimizer_state_dict"] for place in ranks])
    elif UNIVERSAL in folder.children:
        weights = _universal(folder, model, read)
    elif lookup(model, "ds_config", "zero_optimization", "stage") or models[0].name.startswith("zero_pp"):
        raise DamagedError(f"{folder}: the *_optim_states.pt files, which hold the master weights, are missing")
    else:
        return checkpoint
    weights = _frozen(model, models, read) | weights
    weights |= {name: weights[twin] for name, twin in (model.get("shared_params") or {}).items() if twin in weights}
    checkpoint.tree = {**model, "module": {**model["module"], **weights}, "param_shapes": None}
    checkpoint.tree.pop("frozen_param_fragments", None)
    return checkpoint


def stored_copies(folder: Place) -> Iterator[tuple[str, Weight]]:
    """By name, the whole tensors that DeepSpeed loads too: the 16-bit model, and each rank's buffers."""
    if "offloaded_tensors" in folder.children:
        raise EmacliError(
            f"{folder}: training would resume from the NVMe swap files in offloaded_tensors, which "
            f"{option('bundle', True)} cannot rewrite. Without {option('bundle', True)}, the average is written as "
            "plain weights"
        )
    models, experts = _model_files(folder)
    states = [read_file(place).tree for place in experts]
    for place in models:
        model = read_file(place).tree
        states += [model["module"], {} if _is_stage3(place) else model.get("frozen_param_fragments") or {}]
    whole = [(name, t) for state in states for name, t in state.items() if isinstance(t, Tensor) and byte_count(t)]
    yield from whole
    for name, tensor in whole if UNIVERSAL in folder.children else ():  # even frozen and tied ones have a file
        if file := _universal_file(folder, name):
            yield name, _universal_weight(read_file(file).tree, tensor.shape)


def _files(folder: Place, suffix: str) -> list[Place]:
    return [folder.children[name] for name in sorted(folder.children, key=natural_key) if name.endswith(suffix)]


def _model_files(folder: Place) -> tuple[list[Place], list[Place]]:
    """Those of the ranks, and those of single experts."""
    files = _files(folder, "_model_states.pt")
    return [p for p in files if not _EXPERT_FILE.fullmatch(p.name)], [
        p for p in files if _EXPERT_FILE.fullmatch(p.name)
    ]


def _is_stage3(model_file: Place) -> bool:
    return model_file.name.startswith("zero_pp")


def _frozen(model: Any, models: list[Place], read: Read) -> dict[str, Weight]:
    """Stage 3 leaves a slice of each with every rank."""
    frozen = model.get("frozen_param_fragments") or {}
    if not frozen or not _is_stage3(models[0]):
        return {name: tensor for name, tensor in frozen.items() if not _EXPERT_NAME.fullmatch(name)}
    ranks = [frozen, *(read(place)["frozen_param_fragments"] for place in models[1:])]
    return {name: _cut([rank[name] for rank in ranks], 0, model["frozen_param_shapes"][name]) for name in frozen}


def _universal(folder: Place, model: Any, read: Read) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    for name, shape in (pair for shapes in model["param_shapes"] for pair in shapes.items()):
        if (place := _universal_file(folder, name)) is None:
            raise DamagedError(f"{folder}: a DeepSpeed universal checkpoint that lacks {UNIVERSAL}/{name}/fp32.pt")
        weights[name] = _universal_weight(read(place), shape)
    return weights


def _universal_file(folder: Place, name: str) -> Place | None:
    own = folder.children[UNIVERSAL].children.get(name)
    return own.children.get("fp32.pt") if own else None


def _universal_weight(saved: Any, shape: Shape) -> Weight:
    """Converted from stage 3, it is a bare, flat tensor."""
    tensor = saved["param"] if isinstance(saved, dict) else saved
    return tensor if tensor.shape == tuple(shape) else _cut([tensor], 0, shape)


def _partitioned(folder: Place, model: Any, states: list[Any]) -> dict[str, Weight]:
    count = states[0]["partition_count"]
    world = max(count) if isinstance(count, list) else count
    if world != len(states):
        raise DamagedError(f"{folder}: saved by {world} ranks, but {len(states)} *_optim_states.pt are present")
    stage = states[0].get("zero_stage", 1)
    if (stage.args[0] if isinstance(stage, Inert) else stage) == 3:
        return dict(_stage3(model, [state["fp32_flat_groups"] for state in states]))
    return dict(_stage2(model, states))


def _stage2(model: Any, states: list[Any]) -> Iterator[tuple[str, Sharded]]:
    """The ranks' vectors, end to end, hold a group's parameters one after another."""
    experts = Counter(layer for layer, _ in {f.group(1, 2) for f in map(_EXPERT_NAME.fullmatch, model["module"]) if f})
    for group, shapes in enumerate(model["param_shapes"]):
        teams = _teams(model, states, group)
        for team, ranks in enumerate(teams):
            paddings = ranks[0].get("param_alignment_paddings")
            vectors = [state["single_partition_of_fp32_groups"][group] for state in ranks]
            start = 0
            for index, (name, shape) in enumerate(shapes.items()):
                yield _global_name(name, team, len(teams), experts), _cut(vectors, start, shape)
                start += math.prod(shape) + (max(0, paddings[group][index]) if paddings else 0)


def _teams(model: Any, states: list[Any], group: int) -> list[list[Any]]:
    """The ranks that share a group between them: all, or for experts those that hold the same ones."""
    if not any(map(_EXPERT_NAME.fullmatch, model["param_shapes"][group])):
        return [states]
    size = states[0]["partition_count"][group]
    count = len(states) // size
    if lookup(model, "ds_config", "use_data_before_expert_parallelism"):
        return [states[team * size : (team + 1) * size] for team in range(count)]
    return [states[team::count] for team in range(count)]


def _global_name(name: str, team: int, teams: int, experts: Counter[str]) -> str:
    """Each team numbers its own experts from 0. `experts` counts those of each layer."""
    if not team:
        return name
    found = _EXPERT_NAME.fullmatch(name)
    if found is None:
        raise ValueError(f"'{name}' is in a parameter group of experts")
    return f"{found[1]}{team * experts[found[1]] // teams + int(found[2])}{found[3]}"


def _stage3(model: Any, ranks: list[list[Tensor]]) -> Iterator[tuple[str, Sharded]]:
    """Each rank holds an equal, padded slice of every parameter."""

    def find(key: tuple[int, int]) -> list[Piece]:
        start, count = key
        share = -(-count // len(ranks))
        return _slices([tensor for vectors in ranks for _, tensor in _slices(vectors, start, share)], 0, count)

    start = 0
    for shapes in model["param_shapes"]:
        for name, shape in shapes.items():
            count = math.prod(check_shape(shape))
            yield name, Sharded(ranks[0][0].dtype, tuple(shape), find, (start, count), flat=True)
            start += -(-count // len(ranks))
    for vectors in ranks:
        _check_vectors(vectors, start)


def _cut(vectors: list[Tensor], start: int, shape: Shape) -> Sharded:
    count = math.prod(check_shape(shape))
    _check_vectors(vectors, start + count)
    return Sharded(vectors[0].dtype, tuple(shape), lambda key: _slices(vectors, *key), (start, count), flat=True)


def _check_vectors(vectors: list[Tensor], length: int) -> None:
    uniform = all(vector.strides is None and vector.dtype is vectors[0].dtype for vector in vectors)
    if not uniform or sum(math.prod(vector.shape) for vector in vectors) < length:
        raise ValueError("the flat vectors do not hold the parameters that param_shapes lists")


def _slices(vectors: list[Tensor], start: int, count: int) -> list[Piece]:
    """Elements `start` to `start + count` of the vectors laid end to end."""
    ends = list(accumulate(math.prod(vector.shape) for vector in vectors))
    pieces: list[Piece] = []
    for vector, begin, end in zip(vectors, [0, *ends], ends, strict=False):
        low, high = max(begin, start), min(end, start + count)
        if low < high:
            offset = vector.offset + (low - begin) * vector.dtype.size
            pieces.append(((low - start,), vector._replace(shape=(high - low,), offset=offset)))
    return pieces
