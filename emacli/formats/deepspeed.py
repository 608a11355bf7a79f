"""DeepSpeed ZeRO folders: the float32 master weights, cut out of each rank's flat vectors."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from emacli.base.errors import DamagedError, EmacliError
from emacli.base.text import natural_key
from emacli.formats.files import TENSOR_PARALLEL, read_file
from emacli.formats.torch.builders import check_shape
from emacli.storage.places import Place
from emacli.tensors.records import Checkpoint, Inert, Piece, Shape, Sharded, Tensor, lookup


def is_deepspeed(folder: Place) -> bool:
    return any(name.endswith(("_model_states.pt", "_optim_states.pt")) for name in folder.children)


def read_deepspeed(folder: Place) -> Checkpoint:
    def ranks(suffix: str) -> list[Place]:
        return [folder.children[name] for name in sorted(folder.children, key=natural_key) if name.endswith(suffix)]

    model_files, optimizer_files = ranks("_model_states.pt"), ranks("_optim_states.pt")
    if any("mp_rank_00" not in place.name for place in model_files + optimizer_files):
        raise EmacliError(f"{folder}: it holds {TENSOR_PARALLEL}")
    if not model_files:
        raise DamagedError(f"{folder}: it has optimizer states, but no *_model_states.pt")
    checkpoint = read_file(model_files[0])
    checkpoint.place, checkpoint.format, model = folder, "deepspeed", checkpoint.tree
    if not optimizer_files:
        if lookup(model, "ds_config", "zero_optimization", "stage") or model_files[0].name.startswith("zero_pp"):
            raise DamagedError(f"{folder}: the *_optim_states.pt files, which hold the master weights, are missing")
        return checkpoint

    def read(place: Place) -> Any:
        rank = read_file(place)
        checkpoint.files += rank.files
        return rank.tree

    states = [read(place)["optimizer_state_dict"] for place in optimizer_files]
    count = states[0]["partition_count"]
    world = max(count) if isinstance(count, list) else count
    if world != len(states):
        raise DamagedError(f"{folder}: saved by {world} ranks, but {len(states)} *_optim_states.pt are present")
    stage = states[0].get("zero_stage", 1)
    frozen = model.get("frozen_param_fragments") or {}
    if (stage.args[0] if isinstance(stage, Inert) else stage) == 3:
        weights = dict(_stage3(model, [state["fp32_flat_groups"] for state in states]))
        fragments = [frozen, *(read(place)["frozen_param_fragments"] for place in model_files[1:] if frozen)]
        for name in frozen:
            weights[name] = _cut([rank[name] for rank in fragments], 0, model["frozen_param_shapes"][name])
    else:
        weights = frozen | dict(_stage2(model, states))
    weights |= {name: weights[twin] for name, twin in (model.get("shared_params") or {}).items() if twin in weights}
    checkpoint.tree = {**model, "module": {**model["module"], **weights}, "param_shapes": None}
    checkpoint.tree.pop("frozen_param_fragments", None)
    return checkpoint


def _stage2(model: Any, states: list[Any]) -> Iterator[tuple[str, Sharded]]:
    """The ranks' vectors, end to end, hold a group's parameters one after another."""
    paddings = states[0].get("param_alignment_paddings")
    for group, shapes in enumerate(model["param_shapes"]):
        vectors = [state["single_partition_of_fp32_groups"][group] for state in states]
        start = 0
        for index, (name, shape) in enumerate(shapes.items()):
            yield name, _cut(vectors, start, shape)
            start += math.prod(shape) + (max(0, paddings[group][index]) if paddings else 0)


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
