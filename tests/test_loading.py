"""A loaded run gives the files' results, without the files."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_same_bits, averaged, extracted, level, load, refusal, save, series
from test_corpus import unpack

import emacli
from emacli import loading
from emacli.formats.live import uploaded


def varied_run():
    for step in (100, 200, 300, 400):
        tied, conv = torch.randn(5, 4), torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last)
        model = {"a.emb": tied, "a.head": tied, "b.conv": conv, "b.odd": torch.randn(7).bfloat16()}
        model |= {"b.count": torch.tensor(step), "b.empty": torch.zeros(0, 3)}
        save(f"run/step_{step}.pt", {"model": model, "ema": {name: t.clone() for name, t in model.items()}})


@pytest.mark.parametrize("options", [{}, {"sigma_rel": 0.2}, {"last": 2, "module": "b"}, {"source": "ema"}])
def test_the_files_are_not_needed_again(options):
    varied_run()
    expected, run = averaged("run", "files.pt", **options), emacli.load("run")
    shutil.rmtree("run")
    assert_same_bits(averaged(run, "memory.pt", **options), expected)
    emacli.average(run, state := {}, **options)
    assert_same_bits(state, expected)
    assert "a.emb" not in state or "source" in options or state["a.emb"] is state["a.head"]


@pytest.mark.parametrize("case", ["hf-sharded-bf16", "dcp-fsdp2", "lightning"])
def test_other_containers(case):
    unpack(case)
    run = emacli.load("run")
    assert_same_bits(averaged(run, "memory"), averaged("run", "files"))
    assert os.listdir("memory") == os.listdir("files")
    assert emacli.inspect(run).series == emacli.inspect("run").series


def test_what_does_not_fit_streams_and_the_newest_come_first():
    paths = series([1, 2, 3, 6], steps=[8, 9, 10, 11])
    run = emacli.load("run", memory=100)
    assert (run.bytes, run.bytes_left) == (96, 96) and "left on disk" in repr(run) and level(run) == 3
    for path in paths:
        os.unlink(path)
    assert level(run, last=2, no_check=True) == 4.5 and "step_8" in refusal(run, "other.pt")


def test_its_options_are_defaults_and_its_files_are_protected():
    for step in (1, 2):
        save(f"run/{step}.pt", {"model": {"layer.bias": torch.ones(1)}, "ema": {"layer.bias": torch.zeros(1)}})
    run = emacli.load("run", source="ema")
    assert (level(run), level(run, source="raw")) == (0, 1)
    assert extracted(emacli.load("run/2.pt", source="raw"))["layer.bias"] == 0
    assert "never replaced" in refusal(run, "run/2.pt", force=True)
    emacli.average(run, "bundle.pt", bundle=True, source="raw")
    assert load("bundle.pt")["ema"]["layer.bias"] == 1


def test_a_damaged_tensor_is_refused_while_loading():
    path = Path(series([1, 2])[0])
    path.write_bytes(path.read_bytes().replace(torch.ones(6).numpy().tobytes(), torch.zeros(6).numpy().tobytes()))
    with pytest.raises(emacli.EmacliError, match="step_100"):
        emacli.load("run")


def test_weights_that_torch_holds(kernel, monkeypatch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(loading, "_copied", lambda own, name, _: own.tensors(*uploaded(name, own.read(2), device)))
    varied_run()
    assert_same_bits(averaged(emacli.load("run"), "memory.pt"), averaged("run", "files.pt"))
