"""Joins tensors that ranks saved in pieces."""

from typing import TYPE_CHECKING, Any

from emacli.base.errors import DamagedError, EmacliError
from emacli.tensors.records import Inert, Piece, Shape, Sharded, Tensor, entries, lookup

if TYPE_CHECKING:
    from emacli.tensors.grid import Grid


def whole_grid(where: str, name: str, shape: Shape, boxes: list[tuple[Shape, Shape]]) -> "Grid":
    """Refuse pieces, given as corner and size, that do not make up the whole tensor."""
    from emacli.tensors.grid import Grid  # it loads NumPy, which inspecting a file can do without

    has_dimensions = all(len(corner) == len(sizes) == len(shape) for corner, sizes in boxes)
    grid = Grid.of(shape, boxes) if has_dimensions else None
    if grid is None or not grid.is_whole():
        raise DamagedError(f"{where}: the pieces of '{name}' do not make up its shape {shape}. A rank may be missing")
    return grid


def join(where: str, name: str, pieces: list[Piece], shape: Shape | None = None) -> Sharded:
    """One tensor from its pieces. Replicas count once, and the shape defaults to their extent."""
    dtype = pieces[0][1].dtype
    pieces = list({corner: (corner, tensor) for corner, tensor in pieces if 0 not in tensor.shape}.values()) or pieces
    if shape is None:
        ends = [[start + size for start, size in zip(corner, t.shape, strict=False)] for corner, t in pieces]
        shape = tuple(map(max, zip(*ends, strict=False)))
    whole_grid(where, name, shape, [(corner, tensor.shape) for corner, tensor in pieces])
    if any(tensor.dtype is not dtype for _, tensor in pieces):
        raise DamagedError(f"{where}: the pieces of '{name}' differ in dtype")
    return Sharded(dtype, shape, list, pieces)


def is_dtensor(value: Any) -> bool:
    return isinstance(value, Inert) and value.name.endswith(".DTensor")


def join_ranks(where: str, name: str, values: list[Any]) -> Any:
    """Merge what each rank saved with `torch.save`. DTensors record their place; the rest is replicated."""
    first = values[0]
    if is_dtensor(first):
        shape = tuple(first.args[2])
        coordinates = [lookup(value, "_spec", "mesh", "_coordinate_on_dim") for value in values]
        mesh = [1 + max(axis) for axis in zip(*coordinates, strict=True)]
        return join(where, name, [_placed(where, name, shape, mesh, value) for value in values], shape)
    if isinstance(first, dict):
        keys = dict.fromkeys(key for value in values for key in entries(value))
        return {key: join_ranks(where, str(key), [value[key] for value in values if key in value]) for key in keys}
    return first


def _placed(where: str, name: str, shape: Shape, mesh: list[int], dtensor: Inert) -> Piece:
    spec, local = lookup(dtensor, "_spec"), lookup(dtensor, "_local_tensor")
    coordinate = lookup(spec, "mesh", "_coordinate_on_dim")
    corner, sizes = [0] * len(shape), list(shape)
    for placement, count, index in zip(lookup(spec, "placements"), mesh, coordinate, strict=True):
        kind = placement.name.rpartition(".")[2]
        if kind == "Shard":
            dimension = lookup(placement, "dim")
            chunk = -(-sizes[dimension] // count)
            start = min(chunk * index, sizes[dimension])
            corner[dimension] += start
            sizes[dimension] = min(chunk, sizes[dimension] - start)
        elif kind != "Replicate":
            raise EmacliError(f"{where}: '{name}' is placed as {kind}. Save it with torch.distributed.checkpoint")
    if not isinstance(local, Tensor) or (0 not in sizes and local.shape != tuple(sizes)):
        raise DamagedError(f"{where}: a piece of '{name}' does not fit its placement. A rank may be missing")
    return tuple(corner), local
