"""The rules for tensors, on every kernel."""

import math
import random
from pathlib import Path

import pytest
import torch
from helpers import assert_close, assert_same_bits, averaged, full, load, refusal, save, series, weighted

import emacli

pytestmark = pytest.mark.usefixtures("kernel")
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def random_view(rng, shape, dtype):
    """A tensor of this shape with arbitrary strides: permuted, gapped, offset or expanded."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.6 else list(range(len(shape)))
    gap = rng.choice([1, 1, 1, 2, 7])
    stored = torch.randn([shape[d] * gap + (gap > 1) for d in order]).to(dtype)
    view = stored[tuple(slice(gap > 1, None, gap) for _ in order)].permute([order.index(d) for d in range(len(shape))])
    return view[:1].expand(shape) if shape and rng.random() < 0.1 else view


def random_run(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shapes = {f"m{i}.w": [rng.choice([1, 2, 3, 5, 17, 40]) for _ in range(rng.randint(0, 3))] for i in range(8)}
    types = {name: rng.choice(FLOATS) for name in shapes}
    shared = rng.random() < 0.5  # the same strides in every input, as in one real run
    states = []
    for index in range(rng.randint(2, 6)):
        own = random.Random(seed if shared else seed + 100 * index)
        states.append(
            {n: random_view(own, s, types[n] if rng.random() < 0.9 else torch.float32) for n, s in shapes.items()}
        )
    return states, [save(f"s{i}.pt", state) for i, state in enumerate(states)], [rng.uniform(-1, 1) for _ in states]


@pytest.mark.parametrize("seed", range(12))
def test_random_runs_match_float64_whatever_the_chunks(seed, small_chunks):
    states, paths, coefficients = random_run(seed)
    output = ["out.pt", "out.safetensors"][seed % 2]
    result = averaged(paths, output, coefficients=coefficients)
    assert {name: t.dtype for name, t in result.items()} == {name: t.dtype for name, t in states[-1].items()}
    for name, expected in weighted(states, coefficients).items():
        eps = torch.finfo(result[name].dtype).eps
        torch.testing.assert_close(result[name].double(), expected, rtol=eps, atol=1e-14 if eps < 1e-9 else 3e-6)
    whole = Path(output).read_bytes()
    small_chunks(scratch=256 << seed % 3, slab=512, threads=1 + seed % 4)
    averaged(paths, output, coefficients=coefficients)
    assert Path(output).read_bytes() == whole


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("target", ["float32", "float16", "bfloat16", "float64"])
def test_conversion_rounds_like_torch(source, target):
    values = (torch.randn(5000) * 10.0 ** torch.randint(-9, 4, (5000,))).to(source)
    values[:4] = torch.tensor([-0.0, -math.inf, 1 + 2**-8, 1 + 3 * 2**-8])
    assert_same_bits(averaged(save("a.pt", {"w": values}), dtype=target), {"w": values.to(getattr(torch, target))})


def test_float64_is_rounded_once():
    just_above_a_tie = torch.tensor([1 + 2**-8 + 2**-40], dtype=torch.float64)
    assert averaged(save("a.pt", {"w": just_above_a_tie}), dtype="bf16")["w"].item() == 1 + 2**-7


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_matches_torch_for_every_pair_of_values(dtype):
    values = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    pairs = torch.cartesian_prod(*[values[values.isfinite() & (values.abs() < 64) & (values.abs() > 1 / 64)]] * 2)
    paths = [save(f"{i}.pt", {"w": pairs[:, i].to(dtype)}) for i in range(2)]
    assert_same_bits(averaged(paths), {"w": pairs.mean(1).to(dtype)})


def test_float16_without_hardware_conversion(monkeypatch):
    cpu = pytest.importorskip("emacli.engine.cpu.kernel")  # a GPU machine may lack llvmlite
    _, paths, coefficients = random_run(3)
    usual = averaged(paths, coefficients=coefficients, dtype="float16")
    monkeypatch.setattr(cpu, "converts_float16", lambda: False)
    assert_same_bits(averaged(paths, coefficients=coefficients, dtype="float16"), usual)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex(dtype):
    a, b = torch.randn(2, 33, dtype=dtype)
    paths = [save("1.pt", {"z": a.clone().conj()}), save("2.pt", {"z": b.clone()})]
    torch.testing.assert_close(averaged(paths, "out.pt")["z"], (a.conj() + b) / 2)


def test_equal_values_come_out_bit_identical():
    frozen = {
        "mask": torch.tensor([0, -math.inf, -0.0, 3e38, 1e-42]),
        "w": torch.randn(999),
        "h": torch.randn(99).half(),
    }
    paths = [save(f"step_{t}.pt", frozen) for t in (100, 300, 700)]
    assert_same_bits(averaged(paths, decay=0.997), frozen)


def test_each_tensor_keeps_its_dtype_and_integers_come_from_the_newest():
    def state(n):
        constants = {
            "u8": full(200, dtype=torch.uint8),
            "big": torch.tensor(2**24 + 1),
            "mask": torch.tensor([True, False]),
        }
        return {"w": full(n, dtype=torch.float16), "norm": full(n), "count": torch.tensor(n), **constants}

    result = averaged([save(f"{n}.pt", state(n)) for n in (10, 20)])
    assert_same_bits(result, state(15) | {"count": torch.tensor(20)})


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("culprit", [0, 1, 2])
def test_a_bad_value_names_its_file_and_tensor(bad, culprit):
    states = [{"fine": full(n), "broken": full(n, (700,))} for n in range(3)]
    states[culprit]["broken"][650] = bad
    paths = [save(f"step_{n}.pt", state) for n, state in enumerate(states)]
    assert refusal(paths).startswith(f"step_{culprit}.pt: 'broken' holds")
    assert averaged(paths, copy="bro*")["fine"][0] == 1


def test_overflow_names_the_tensor():
    path = save("a.pt", {"fine": full(1), "large": full(70000)})
    assert "'large' overflows float16" in refusal(path, dtype="float16")
    assert "'large' overflows float16" in refusal(path, dtype="float16", copy="large")


def test_a_sweep_has_the_bits_of_its_single_runs(small_chunks):
    torch.manual_seed(0)

    def state():
        return {
            "w": torch.randn(40, 50).t(),
            "bn.running_var": torch.rand(7),
            "n": torch.tensor(3),
            "c": torch.ones(9, 8).int().t(),
        }

    paths = [save(f"step_{t}.pt", {"ema": state(), "ema2": state()}) for t in range(100, 1300, 100)]
    small_chunks(slab=2048)
    for options in ({"source": "ema"}, {"stored_sigma_rel": "0.05,0.1"}):
        emacli.average(paths, "sweep-{}.pt", sigma_rel="0.02:0.11:0.03", force=True, **options)
        for value in (0.02, 0.05, 0.08, 0.11):
            emacli.average(paths, "single.pt", sigma_rel=value, force=True, **options)
            assert Path("single.pt").read_bytes() == Path(f"sweep-{value}.pt").read_bytes()


def test_statistics_match_torch(small_chunks):
    small_chunks()
    states = [{"a": torch.randn(300), "b": torch.randn(5), "mask": full(-math.inf)} for _ in range(4)]
    report = emacli.average([save(f"{n}.pt", state) for n, state in enumerate(states)], "out.pt")
    flat = [torch.cat([state["a"], state["b"]]) for state in (*states, load("out.pt"))]
    stats, (*inputs, newest, result) = report.outputs[0].statistics, flat
    expected = [newest.norm(), result.norm(), (result - newest).norm(), *((x - newest).norm() for x in inputs), 0]
    found = [stats.newest_norm, stats.norm, stats.distance, *(input.distance for input in report.inputs)]
    assert found == pytest.approx([float(value) for value in expected], rel=1e-5)
    change = (result - newest)[300:].norm() / newest[300:].norm()
    assert report.outputs[0].tensors[1].relative_change == pytest.approx(change.item(), rel=1e-5)


def test_many_inputs():
    assert_close(averaged(series(range(50)), "out.pt"), {"layer.weight": full(24.5, (2, 3)), "layer.bias": full(24.5)})
