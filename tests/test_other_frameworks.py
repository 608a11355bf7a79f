"""Checkpoints of TensorFlow, Keras, Flax and Orbax are refused by name."""

import io
import zipfile
from pathlib import Path

import pytest
from helpers import level, refusal, series

MSGPACK = b"\x83\xa4step\x01\xa6params\x80"
TENSORFLOW = {"model.ckpt-1000.data-00000-of-00001": bytes(64), "model.ckpt-1000.index": bytes(48)}
TENSORFLOW["checkpoint"] = b'model_checkpoint_path: "model.ckpt-1000"\n'


def keras_archive():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("model.weights.h5", b"\x89HDF")
    return data.getvalue()


FOLDERS = [
    (TENSORFLOW, "TensorFlow"),
    ({"export/saved_model.pb": b"\x08\1", "export/variables/variables.index": bytes(48)}, "TensorFlow"),
    ({"epoch_1.weights.h5": b"\x89HDF\r\n"}, "Keras"),
    ({"epoch_1.keras": keras_archive()}, "Keras"),
    ({"flax_model.msgpack": MSGPACK}, "Flax"),
    ({"checkpoint_1000": MSGPACK}, "Flax"),
    ({"1000/_CHECKPOINT_METADATA": b"{}", "1000/default/manifest.ocdbt": bytes(9)}, "Orbax"),
    ({"1000/default/params.kernel/.zarray": b"{}"}, "Orbax"),
]


def write(files):
    for name, data in files.items():
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).write_bytes(data)


@pytest.mark.parametrize(("files", "name"), FOLDERS)
def test_a_folder_or_any_of_its_files(files, name):
    write(files)
    for given in ("run", "run/*", *(f"run/{file}" for file in files)):
        assert name in refusal(given), given


def test_a_prefix():
    write(TENSORFLOW)
    assert "TensorFlow" in refusal("run/model.ckpt-1000")
    assert "no such file" in refusal("run/model.ckpt-2000")


@pytest.mark.parametrize("files", [files for files, _ in FOLDERS])
def test_torch_saves_beside_them_are_averaged(files):
    write(files)
    series([1, 3], "run/net_{}.pt")
    assert level("run") == 2


def test_a_torch_file_may_have_any_suffix():
    assert level(series([1, 3], "run/step_{}.h5")) == 2
