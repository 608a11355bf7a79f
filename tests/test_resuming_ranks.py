"""FSDP2, Megatron-Core and DeepSpeed train on two CPU ranks, and then resume from a bundle."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import assert_close, assert_same_bits, load, refusal, weighted

import emacli

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="gloo")
COEFFICIENTS = (0.5, 0.3, 0.2)


def on_two_ranks(task, *variants):
    command = [sys.executable, Path(__file__).with_name("sharded_trainers.py"), task, *variants]
    with open("log", "w") as log:
        code = subprocess.run(command, stdout=log, stderr=log, timeout=600).returncode
    assert not code, Path("log").read_text()[-3000:]


def write(variant, output="bundle", **options):
    emacli.average(
        sorted(Path(variant, "run").glob("*[0-9]*/")), f"{variant}/{output}", coefficients=COEFFICIENTS, **options
    )


def expected(variant, rank, what):
    return weighted([load(f"{variant}/held-{step}-{rank}.pt")[what] for step in (1, 2, 3)], COEFFICIENTS)


def check_resumed(variant):
    for rank in (0, 1):
        resumed, masters = load(f"{variant}/resumed-{rank}.pt"), expected(variant, rank, "masters")
        assert_close(resumed["masters"], masters)
        for name, reference in expected(variant, rank, "weights").items():
            torch.testing.assert_close(resumed["weights"][name].double(), reference, rtol=0.01, atol=0.002)
            if name in masters:
                assert resumed["weights"][name].equal(resumed["masters"][name].to(resumed["weights"][name].dtype))


def test_fsdp2(monkeypatch):
    monkeypatch.setattr("emacli.plan.dcp.CHUNK_BYTES", 60)  # so the chunks straddle the ranks
    on_two_ranks("train", "fsdp")
    write("fsdp", bundle=True)
    write("fsdp", "weights", format="dcp")
    on_two_ranks("resume", "fsdp")
    check_resumed("fsdp")
    resumed = load("fsdp/resumed-1.pt")
    assert_same_bits(resumed["alone"], resumed["weights"])


@pytest.mark.frameworks
def test_deepspeed():
    pytest.importorskip("deepspeed")
    variants = [
        "zero0",
        "zero1",
        "zero1-accumulate",
        "zero2",
        "zero3",
        "zero2-moe",
        "zero2-universal",
        "zero3-universal",
    ]
    on_two_ranks("train", *variants)
    for variant in variants:
        write(variant, bundle=True)
    on_two_ranks("resume", *variants)
    for variant in variants:
        check_resumed(variant)


@pytest.mark.frameworks
def test_megatron_core():
    pytest.importorskip("megatron.core")
    named, pickled = ["megatron", "megatron-fully_reshardable"], "megatron-dp_zero_gather_scatter"
    flat = ["megatron-dp_reshardable", "megatron-dp_reshardable-tp", "megatron-dp_reshardable-buckets"]
    on_two_ranks("train", *named, *flat, pickled)
    for variant in named + flat:
        write(variant, bundle=True)
    assert "fully_reshardable" in refusal(f"{pickled}/run", "bundle", bundle=True)
    write(pickled, format="dcp")
    on_two_ranks("resume", *named, *flat, pickled)
    for variant in named + flat:
        check_resumed(variant)
    assert_close(load(f"{pickled}/resumed-1.pt")["weights"], expected(pickled, 1, "weights"))
