"""Threads, the generated reader, and what the two kernels must have in common."""

import os
import threading
import time
from pathlib import Path

import pytest
import torch
from helpers import assert_same_bits, averaged, full, refusal, save, series

import emacli
from emacli.engine import devices, pace
from emacli.engine.columns import Column
from emacli.engine.cpu import walk
from emacli.engine.worker import Worker
from emacli.storage import descriptors

TYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def hard_values(dtype):
    """Whole tiles and a ragged one, over the type's whole range, with subnormals and ties."""
    values = torch.randn(3 * 4096 + 77, dtype=torch.float64) * 10.0 ** torch.randint(-9, 3, (3 * 4096 + 77,))
    values[:6] = torch.tensor([-0.0, 1e-42, -torch.inf, 1 + 2**-8, 1 + 2**-11, 6e-8])
    return values.to(dtype)


@pytest.mark.parametrize("target", TYPES)
@pytest.mark.parametrize("source", [*TYPES, None])
def test_triton_gives_the_cpu_kernels_bits_and_statistics(source, target, use_triton):
    states = [{"w": hard_values(source or TYPES[n]), "b": torch.randn(5)} for n in range(4)]
    paths = [save(f"step_{n + 1}00.pt", state) for n, state in enumerate(states)]
    on_cpu = emacli.average(paths, "cpu-{}.pt", decay=[0.99, 0.999], dtype=str(target))
    use_triton()
    on_gpu = emacli.average(paths, "gpu-{}.pt", decay=[0.99, 0.999], dtype=str(target))
    for ours, theirs in zip(on_cpu.outputs, on_gpu.outputs, strict=True):
        assert Path(ours.path).read_bytes() == Path(theirs.path).read_bytes()
        assert vars(ours.statistics) == pytest.approx(vars(theirs.statistics), rel=1e-4)
    assert [i.distance for i in on_cpu.inputs] == pytest.approx([i.distance for i in on_gpu.inputs], rel=1e-4)


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize(("outputs", "threads"), [(1, None), (8, None), (256, None), (1, 64), (256, 64)])
def test_triton_buffers_stay_within_the_memory_bound(resident, outputs, threads, monkeypatch):
    pytest.importorskip("triton")
    from emacli.engine.gpu import kernel

    monkeypatch.setattr(devices, "cores", lambda: 64)
    sizes = []

    def measure(plan, _, team, notes):
        machine = devices.gpu_machine(plan, "cpu", resident, threads, team)
        one = kernel.GpuKernel(machine.sizes, None, "cpu", resident)
        sizes.append(machine.threads * (len(one._inputs) + len(one._results) + plan.jobs[0].coefficients.nbytes))
        raise emacli.EmacliError("measured")

    monkeypatch.setattr(devices, "choose_device", measure)
    inputs = [{"w": full(n), "step": 100 * n} for n in range(1, 9)] if resident else series(range(8))
    refusal(inputs, "{}.pt", sigma_rel=[0.02 + n / 1000 for n in range(outputs)], threads=threads)
    assert sizes[0] <= devices.GPU_MEMORY


def large_run(suffix="pt"):
    return [save(f"{n}.{suffix}", {f"m{i}.w": torch.randn(200_003) for i in range(9)}) for n in range(10)]


def test_plain_files_are_read_without_python(monkeypatch):
    paths = large_run()
    expected = averaged(paths)
    monkeypatch.setattr(Column, "read", None)
    assert_same_bits(averaged(paths), expected)


@pytest.mark.parametrize("lacking", ["crc32", "descriptors"])
def test_python_reads_and_checks_what_generated_code_cannot(lacking, monkeypatch):
    paths = large_run()
    expected, calls = averaged(paths), walk.library_calls()
    if lacking == "crc32":
        monkeypatch.setattr(walk, "library_calls", lambda: {k: v for k, v in calls.items() if "crc" not in k})
    else:
        monkeypatch.setattr(descriptors, "MOST_SHARED", 3)
    assert_same_bits(averaged(paths), expected)
    with open(paths[5], "r+b") as file:
        file.seek(1 << 20)
        file.write(b"\0")
    assert "CRC" in refusal(paths, force=True)


def test_a_mask_is_summed_again_without_counting_its_crc_twice(small_chunks):
    small_chunks(slab=4096)
    states = [{"w": full(n, (9000,))} for n in (1, 3)]
    for state in states:
        state["w"][[2000, 7000]] = torch.tensor([-torch.inf, -1e30])
    report = emacli.average([save(f"{n}.pt", state) for n, state in enumerate(states)], found := {})
    assert found["w"][[0, 2000, 7000]].equal(torch.tensor([2, -torch.inf, -1e30]))
    assert report.outputs[0].statistics.norm == pytest.approx(2 * 8998**0.5, rel=1e-5)


@pytest.fixture
def threads_used(monkeypatch):
    seen, run = set(), Worker.run
    monkeypatch.setattr(Worker, "run", lambda *arguments: (seen.add(threading.current_thread()), run(*arguments)))
    return seen


def test_the_number_of_threads_changes_no_byte(threads_used):
    paths = large_run()
    emacli.average(paths, "one.pt", threads=1)
    assert len(threads_used) == 1
    emacli.average(paths, "many.pt", threads=64)
    assert Path("one.pt").read_bytes() == Path("many.pt").read_bytes()
    assert "--threads 0" in refusal(paths, threads=0) and "limit" in refusal(paths, threads=10**6)


@pytest.mark.parametrize(("threads", "grows"), [(None, True), (1, False)])
def test_slow_reads_bring_more_threads_unless_their_number_is_given(threads, grows, threads_used, monkeypatch):
    paths, read = large_run("safetensors")[:2], Column.read
    monkeypatch.setattr(devices, "cores", lambda: 1)
    monkeypatch.setattr(descriptors, "MOST_SHARED", 0)
    monkeypatch.setattr(Column, "read", lambda *arguments: (time.sleep(0.03), read(*arguments)))
    emacli.average(paths, "out.pt", threads=threads)
    assert (len(threads_used) > 1) == grows


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
        (
            "2:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("3:memory:/\n2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cpu_quotas(membership, files, cores, monkeypatch):
    control_groups(membership, files, monkeypatch)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert pace.cores() == cores


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "5000\n"}),
        ("0::/job/step", {"memory.max": "9000", "job/memory.max": "5000", "job/step/memory.max": "max"}),
        ("3:memory:/job\n2:cpu:/", {"memory/job/memory.limit_in_bytes": "5000"}),
    ],
)
def test_memory_limits(membership, files, monkeypatch):
    control_groups(membership, files, monkeypatch)
    assert pace.host_memory() == 5000


def control_groups(membership, files, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(pace, "CGROUPS", Path())
    monkeypatch.setattr(pace, "MEMBERSHIP", Path("membership"))
