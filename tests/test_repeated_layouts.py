"""What is worked out once for a run's layout must never stand in for a save that differs."""

import gc
import weakref
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import assert_close, assert_same_bits, averaged, refusal, save, weighted

import emacli
from emacli.formats.torch import builders


def state(count=5, dtype=torch.float32):
    return {f"layers.{n}.weight": torch.randn(2, 3).to(dtype) for n in range(count)}


def test_a_runs_tensors_are_interpreted_once(monkeypatch):
    states, built = [state(1500) for _ in range(3)], []
    rebuild = "torch._utils._rebuild_tensor_v2"
    plain = builders.BUILDERS[rebuild]
    monkeypatch.setitem(builders.BUILDERS, rebuild, lambda *arguments: built.append(1) or plain(*arguments))
    steps = (10, 1000, 100_000)  # each takes another number of bytes
    paths = [save(f"{step}.pt", {"step": step, "model": own}) for step, own in zip(steps, states, strict=True)]
    assert_close(averaged(paths), weighted(states, [1 / 3] * 3))
    assert len(built) == 1500


@pytest.mark.parametrize("shared", ["names", "storages", "tensors"])
def test_later_entries_may_refer_to_a_skipped_batch(shared):
    for path in ("a.pt", "b.pt"):
        first = state()
        again = {"names": lambda t: t + 1, "storages": lambda t: t.t(), "tensors": lambda t: t}[shared]
        second = {name: again(tensor) for name, tensor in first.items()}
        save(path, {"first": first, "second": second})
        assert_same_bits(averaged(path, source=".second"), second)


def test_the_same_opcodes_may_mean_another_dtype():
    for dtype in (torch.float16, torch.bfloat16):  # the model refers back to the loss's type of storage
        model = state(dtype=dtype)
        save("a.pt", {"loss": torch.ones((), dtype=dtype), "model": model})
        assert_same_bits(averaged("a.pt"), model)


def test_a_short_storage_is_refused_after_a_sound_one():
    averaged(save("sound.pt", state()))
    with zipfile.ZipFile("sound.pt") as sound, zipfile.ZipFile("short.pt", "w") as short:
        for name in sound.namelist():
            short.writestr(name, sound.read(name)[:-4] if name.endswith("data/3") else sound.read(name))
    assert "outside its storage" in refusal("short.pt", "new.pt")


def test_a_short_safetensors_file_is_refused_after_a_sound_one():
    averaged(save("sound.safetensors", state()))
    Path("short.safetensors").write_bytes(Path("sound.safetensors").read_bytes()[:-4])
    assert "cut short" in refusal("short.safetensors", "new.pt")


def test_no_tensor_of_the_callers_is_kept():
    states = [state(), state()]
    references = [weakref.ref(tensor) for own in states for tensor in own.values()]
    emacli.average(states, {})
    del states
    gc.collect()
    assert not any(reference() is not None for reference in references)
