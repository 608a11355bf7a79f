"""Opens a single file, by what its bytes are and not by its suffix."""

import io
import re
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from emacli.base import limits
from emacli.base.errors import DamagedError, EmacliError, NoWeightsError
from emacli.base.spelling import option
from emacli.formats import archive
from emacli.formats.other_frameworks import other_framework
from emacli.formats.safetensors import RECIPE_KEY, RECORD_KEY, is_safetensors, read_safetensors
from emacli.formats.sidecars import parse_mapping
from emacli.formats.torch import read as torch_files
from emacli.storage.compressed import Decoded, gzip
from emacli.storage.places import Place
from emacli.storage.sources import Stream
from emacli.tensors.records import Checkpoint, Deferred, Storage

if TYPE_CHECKING:
    from tarfile import TarInfo

WEIGHT_SUFFIX = re.compile(r"\.(safetensors|sft|pth\.tar|pt\.tar|pth?|bin|ckpt|th|tar|pkl|pickle|nemo|gguf)$", re.I)

UNSUPPORTED = {
    b"GGUF": "a GGUF file, which emacli does not read. Average the checkpoints that it was converted from",
    b"version https://git-lfs": "a Git LFS pointer, not the checkpoint itself. Fetch it with `git lfs pull`",
}
TENSOR_PARALLEL = (
    "per-rank tensor-parallel or pipeline-parallel files, which do not say how their pieces join. "
    "Merge the ranks with the trainer's own tool first"
)
PART_OF_A_RECORDING = (
    "a recorder's snapshot, which means nothing without the others. Give its whole folder, and nothing else, to "
    "`average`, `tune` or `inspect`"
)


def stem(name: str) -> str:
    return WEIGHT_SUFFIX.sub("", name)


def is_container(head: bytes) -> bool:
    """Whether a file's first bytes are those of safetensors, a zip or a pickle."""
    return is_safetensors(head) or head.startswith(archive.MAGIC) or re.match(b"\x80[\2-\5]", head) is not None


def is_archive(head: bytes) -> bool:
    """Whether a file's first 264 bytes are those of a tar, plain or gzipped."""
    return not is_container(head) and (head.startswith(b"\x1f\x8b") or head[257:262] == b"ustar")


def read_file(place: Place) -> Checkpoint:
    source = place.open()
    checkpoint = Checkpoint(place, "", None, [source])
    _read(checkpoint, Storage(source, 0, source.size))
    return checkpoint


def _read(checkpoint: Checkpoint, data: Storage, archived: bool = False) -> None:
    place, recipe = checkpoint.place, None
    head = data.source.read(data.start, min(data.size, 264))
    if is_safetensors(head) and not archived and not head.startswith(b"GGUF"):
        checkpoint.format = "safetensors"
        checkpoint.tree, checkpoint.metadata = read_safetensors(data.source)
        if RECORD_KEY in checkpoint.metadata:
            raise EmacliError(
                f"{place}: {PART_OF_A_RECORDING}. {option('to_step')} and {option('last')} choose a part of it"
            )
        recipe = checkpoint.metadata.get(RECIPE_KEY, "").encode(errors="replace")
    elif head.startswith(archive.MAGIC):
        members = archive.read_members(data)
        if archived or torch_files.pickle_member(members):
            checkpoint.format = "torch zip"
            checkpoint.tree, recipe = torch_files.read_members(data.source.name, members, checkpoint.inert)
        else:
            checkpoint.format, checkpoint.tree = "zip", _read_zipped_files(checkpoint, members)
            recipe = members[torch_files.RECIPE_MEMBER].read() if torch_files.RECIPE_MEMBER in members else None
    elif re.match(b"\x80[\2-\5]", head):
        checkpoint.tree, checkpoint.format = torch_files.read_pickle(data, checkpoint.inert)
        recipe = torch_files.trailing_recipe(data)
    elif not archived and is_archive(head):
        _read(checkpoint, archived_weights(place, data, head)[0], archived=True)
        checkpoint.format = "nemo"
    else:
        raise _unrecognised(place, head)
    if recipe:
        checkpoint.recipe = parse_mapping(recipe, f"{place}: its recipe")


def _read_zipped_files(checkpoint: Checkpoint, members: dict[str, Storage]) -> dict[str, Any]:
    """A zip of torch files, as stable-baselines3 writes. Its other members are read as JSON if they are asked for."""
    tree: dict[str, Any] = {}
    for name, member in members.items():
        if re.search(r"\.pth?$", name):
            part = Checkpoint(checkpoint.place, "", None, [], inert=checkpoint.inert)
            _read(part, member, archived=True)
            tree[stem(name)] = part.tree
    if not tree:
        reason = other_framework(checkpoint.place) or "a zip archive, but torch.save did not write it or anything in it"
        raise NoWeightsError(f"{checkpoint.place}: {reason}")
    texts = {name: member for name, member in members.items() if "." not in name and member.size <= limits.HEADER_BYTES}
    return {name: Deferred(partial(_json_or_nothing, member)) for name, member in texts.items()} | tree


def _json_or_nothing(member: Storage) -> Any:
    with suppress(DamagedError):
        return parse_mapping(member.read(), member.source.name)


def _unrecognised(place: Place, head: bytes) -> EmacliError:
    for magic, reason in UNSUPPORTED.items():
        if head.startswith(magic):
            return EmacliError(f"{place}: {reason}")
    if not head:
        return DamagedError(f"{place}: the file is empty")
    if named := other_framework(place):
        return EmacliError(f"{place}: {named}")
    if head[8:9] == b"{":
        return EmacliError(f"{place}: its header declares a size over the limit, so it is not valid safetensors")
    return DamagedError(f"{place}: not a checkpoint: it is neither safetensors, a torch file nor a .nemo archive")


def archived_weights(place: Place, data: Storage, head: bytes) -> tuple[Storage, "TarInfo"]:
    """The weights inside a .nemo archive, read in place, and their member."""
    import tarfile

    source = Decoded(data.source, 0, data.size, gzip) if head[257:262] != b"ustar" else data.source
    try:
        with tarfile.open(fileobj=io.BufferedReader(Stream(source, 0, source.size)), mode="r:") as tar:
            members = tar.getmembers()
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise DamagedError(f"{place}: not a whole tar archive ({error})") from None
    weights = [member for member in members if member.name.endswith("model_weights.ckpt") and member.isfile()]
    if len(weights) > 1:
        raise EmacliError(f"{place}: it holds {TENSOR_PARALLEL}")
    if not weights:
        if any(member.name == "storages" for member in members):
            raise EmacliError(f"{place}: torch's earliest, tar-based format. Load and save it again with torch")
        raise NoWeightsError(f"{place}: an archive without a model_weights.ckpt. Unpack it and name what it holds")
    if weights[0].offset_data + weights[0].size > source.size:
        raise DamagedError(f"{place}: cut short: the archive ends inside its weights")
    return Storage(source, weights[0].offset_data, weights[0].size), weights[0]
