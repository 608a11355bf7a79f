"""Opens a container: a file, or a folder whose files only make sense together."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from emacli.base.errors import DamagedError, EmacliError
from emacli.formats import huggingface
from emacli.formats.deepspeed import is_deepspeed, read_deepspeed
from emacli.formats.files import TENSOR_PARALLEL, read_file
from emacli.formats.pieces import is_dtensor, join_ranks
from emacli.storage.places import Held, Place
from emacli.tensors.records import Checkpoint, entries

_DCP_METADATA = re.compile(r"(__\d+)?\.metadata")
_DTENSOR_FILE = re.compile(r"model_(world_size_\d+_rank_)?\d+\.pt")
# One of several ranks. The group is the number, which for the first rank says nothing until a second is seen.
_PER_RANK = re.compile(r"(?:mp|tp)_rank_(\d+)(?:_pp_rank)?(?:_\d+)?|consolidated\.(\d+)\.pth|.*-model_part-(\d+)\b.*")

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


def read_container(place: Place) -> Checkpoint:
    with interpreting(place):
        if isinstance(place, Held):
            from emacli.formats.live import read_held

            return read_held(place)
        if place.is_folder:
            reader = folder_reader(place)
            assert reader
            return reader(place)
        if place.name.endswith(".distcp") or place.name == ".metadata":
            is_unlisted = place.remote and not place.parent.children
            remedy = "A web server lists no folders, so download it" if is_unlisted else "Name its folder instead"
            raise EmacliError(f"{place}: only one shard of a distributed checkpoint. {remedy}")
        if _is_one_of_several_ranks(place) or _is_one_of_several_ranks(place.parent):
            raise EmacliError(f"{place}: one of several {TENSOR_PARALLEL}")
        checkpoint = huggingface.read_index(place) if place.name.endswith(".json") else read_file(place)
        huggingface.refuse_part(checkpoint)
        return checkpoint


def folder_reader(folder: Place) -> Reader | None:
    """None for a folder that only holds containers, or anything else."""
    names = folder.children
    if any(map(_is_one_of_several_ranks, names.values())) and not huggingface.model_file(folder):
        return _refusal(f"it holds {TENSOR_PARALLEL}")
    if any(name.endswith(".distcp") or _DCP_METADATA.fullmatch(name) for name in names):
        return _read_dcp
    if is_deepspeed(folder):
        return read_deepspeed
    if any(map(_DTENSOR_FILE.fullmatch, names)) and ("metadata.pkl" in names or any("_rank_" in n for n in names)):
        return _read_dtensors
    if huggingface.shard_files(folder) and not any(map(huggingface.INDEX_NAME.fullmatch, names)):
        return None if huggingface.model_file(folder) else huggingface.read_pieces
    return None


def _is_one_of_several_ranks(place: Place) -> bool:
    name = place.name
    if not (rank := _PER_RANK.fullmatch(name)):
        rank = re.fullmatch(r"(?:zero_pp_rank_\d+_)?mp_rank_(\d+)_model_states\.pt", name)
    if not rank:
        return False
    end = rank.end(rank.lastindex or 0)
    is_staged = end < len(name) and name.startswith(("mp_rank", "tp_rank")) and "." not in name
    return bool(int(rank[rank.lastindex or 0]) or is_staged or place.beside(f"{name[: end - 1]}1{name[end:]}"))


def _refusal(reason: str) -> Reader:
    def refuse(folder: Place) -> Checkpoint:
        raise EmacliError(f"{folder}: {reason}")

    return refuse


def _read_dcp(folder: Place) -> Checkpoint:
    from emacli.formats.dcp import read_dcp  # it loads NumPy, which inspecting a file can do without

    return read_dcp(folder, [place for name, place in folder.children.items() if _DCP_METADATA.fullmatch(name)])


def _read_dtensors(folder: Place) -> Checkpoint:
    """One `torch.save` of DTensors per rank."""
    ranks = [read_file(place) for name, place in folder.children.items() if _DTENSOR_FILE.fullmatch(name)]
    if len(ranks) > 1 and not any(is_dtensor(value) for value in entries(ranks[0].tree).values()):
        raise EmacliError(f"{folder}: it holds {TENSOR_PARALLEL}")
    tree = join_ranks(folder.path, "", [rank.tree for rank in ranks])
    return Checkpoint(folder, "per-rank DTensors", tree, [file for rank in ranks for file in rank.files])
