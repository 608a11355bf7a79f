"""Names the checkpoints of TensorFlow, Keras and Flax. It is asked only where nothing could be read."""

import re
from collections import deque
from contextlib import suppress
from itertools import islice

from emacli.base.errors import EmacliError
from emacli.storage.places import Place

LOOKED_AT = 200  # entries of a folder and its subfolders
_TENSORFLOW, _KERAS, _FLAX = "a TensorFlow checkpoint", "an HDF5 or Keras (TensorFlow) file", "a Flax (JAX) checkpoint"
_BY_NAME = {
    r".*\.data-\d{5}-of-\d{5}|saved_model\.pb(txt)?|.*ckpt.*\.(index|meta)|variables\.index": _TENSORFLOW,
    r".*\.(keras|h5|hdf5)": _KERAS,
    r".*\.(msgpack|flax)": _FLAX,
    r"_CHECKPOINT_METADATA|_METADATA|manifest\.ocdbt|\.zarray|.*\.orbax-checkpoint.*": "an Orbax (JAX) checkpoint",
}
_BY_BYTES = {
    rb"\x89HDF": _KERAS,
    rb"model_checkpoint_path:": _TENSORFLOW,  # the file `checkpoint`, which names the newest prefix
    rb"[\x81-\x8f][\xa3-\xbf][A-Za-z_]{3}": _FLAX,  # a msgpack map, and its first key
}


def other_framework(place: Place) -> str | None:
    """A message, if this is another framework's file, a prefix such as `model.ckpt-1000`, or a folder of those."""
    pending = deque([place])
    with suppress(EmacliError, OSError):
        for _ in range(LOOKED_AT):
            found = pending.popleft()
            if kind := _kind(found):
                what = kind if found is place else f"{found} is {kind}"
                return f"{what}, which emacli does not read. Convert the weights to safetensors or torch files first"
            if found.is_folder:
                pending += islice(found.children.values(), LOOKED_AT // 4)
            if not pending:
                break
    return None


def _kind(place: Place) -> str | None:
    if not place.exists():
        return _TENSORFLOW if place.beside(f"{place.name}.index") else None
    if named := next((kind for pattern, kind in _BY_NAME.items() if re.fullmatch(pattern, place.name)), None):
        return named
    if place.is_folder:
        return None
    if place.name.endswith(".index") and any(n.startswith(place.name[:-5] + "data-") for n in place.parent.children):
        return _TENSORFLOW
    if place.remote and "." in place.name and not place.name.endswith(".ckpt"):
        return None  # each look is a request
    source = place.open()
    head = source.read(0, min(source.size, 32))
    return next((kind for pattern, kind in _BY_BYTES.items() if re.match(pattern, head)), None)
