"""Averages that land in a model, and inputs that come from one."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import assert_same_bits, averaged, full, save, series, weights
from torch import nn

import emacli
from emacli.base.errors import DeviceError
from emacli.engine import devices
from emacli.formats.live import _Memory
from emacli.plan.plan import Plan

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def net():
    return nn.Sequential(nn.Conv2d(3, 9, 3), nn.BatchNorm2d(9), nn.Linear(40, 50))


def run(make=net, name="run/step_{}.pt"):
    return [save(name.format(step), make().state_dict()) for step in (100, 200, 300)]


def copy_of(model):
    return {name: tensor.detach().cpu().clone() for name, tensor in model.state_dict().items()}


def refused(inputs, model, **options):
    before = copy_of(model)
    with pytest.raises(emacli.EmacliError) as error:
        emacli.average(inputs, model, **options)
    assert_same_bits(copy_of(model), before)
    assert "half-written" not in str(error.value)
    return str(error.value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("saved", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("held", [torch.contiguous_format, torch.channels_last])
def test_a_model_is_filled_in_place_with_a_files_bits(dtype, saved, held, kernel, small_chunks):
    small_chunks(slab=2048)
    paths, model = run(lambda: net().to(memory_format=saved)), net().to(DEVICE, dtype, memory_format=held)
    addresses = [tensor.data_ptr() for tensor in model.state_dict().values()]
    report = emacli.average(paths, model, decay=0.99)
    assert [tensor.data_ptr() for tensor in model.state_dict().values()] == addresses
    assert sorted(Path().iterdir()) == [Path("run")] and report.outputs[0].path == "<Sequential>"
    assert_same_bits(copy_of(model), averaged(paths, decay=0.99, dtype=str(dtype)))


def test_state_dicts_give_the_bits_of_their_files(kernel, small_chunks):
    def state():
        whole = torch.randn(900, device=DEVICE)
        return {
            "a.w": whole[:600].view(20, 30),
            "a.b": whole[601:],
            "t.w": torch.randn(30, 41, device=DEVICE).bfloat16().t(),
            "gaps": torch.randn(50, device=DEVICE)[::2],
            "z": torch.randn(5, dtype=torch.complex64, device=DEVICE).conj(),
            "n": torch.tensor(7, device=DEVICE),
            "none": torch.zeros(0, 3, device=DEVICE),
        }

    states = [state() for _ in range(11)]
    expected = averaged([save(f"{n}.pt", each) for n, each in enumerate(states)], "out.pt", profile="linear")
    small_chunks()
    emacli.average(states, found := {}, profile="linear")
    assert list(found) == list(expected) and found["a.w"].device.type == DEVICE
    assert_same_bits({name: tensor.cpu() for name, tensor in found.items()}, expected)
    assert_same_bits(averaged(states, "other.pt", profile="linear"), expected)


def test_reading_through_torch_as_from_a_gpu(monkeypatch):
    monkeypatch.setattr(_Memory, "read_into", _Memory._download)
    whole = torch.arange(50)
    state = {"a": whole[:20], "b": whole[20:], "c": torch.arange(12).view(3, 4).t()}
    emacli.average(state, found := {})
    assert_same_bits(found, state)


def test_whole_checkpoints_modules_and_paths_as_inputs():
    saves = [{"model": weights(n), "ema": weights(10 * n), "step": 100 * n} for n in (3, 1, 2)]
    report = emacli.average(saves, found := {}, last=2)
    assert [input.step for input in report.inputs] == [200, 300] and found["layer.bias"][0] == 2.5
    emacli.extract_ema(saves[0], found)
    assert found["layer.bias"][0] == 30
    model = nn.ModuleDict({"layer": nn.Linear(3, 2)})
    emacli.average(weights(1), model)
    emacli.average([model, save("other.pt", weights(5))], model, coefficients=[0.75, 0.25])
    assert_same_bits(copy_of(model), weights(2))


def test_wrappers_on_either_side():
    paths = run(lambda: nn.DataParallel(net()))
    expected = averaged(paths)
    for wrap in (torch.compile, nn.DataParallel, lambda inner: nn.DataParallel(torch.compile(inner))):
        emacli.average(paths, wrap(model := net()))
        assert_same_bits(copy_of(model), expected)
    model = net()
    model[2] = nn.DataParallel(model[2])
    emacli.average(paths, model)
    assert model[2].module.weight.cpu().equal(expected["2.weight"])


def language_model(tied=True):
    model = nn.ModuleDict({"embed": nn.Embedding(5, 4), "head": nn.Linear(4, 5, bias=False)})
    model.head.weight = model.embed.weight if tied else model.head.weight
    return model


def test_tied_weights():
    states = [language_model().state_dict() for _ in range(2)]
    mean = (states[0]["embed.weight"] + states[1]["embed.weight"]) / 2
    once = [{"embed.weight": state["embed.weight"]} for state in states]
    twice = [{name: tensor.clone() for name, tensor in state.items()} for state in states]
    for inputs, tied in ((states, True), (states, False), (once, True), (twice, True)):
        emacli.average(inputs, model := language_model(tied))
        torch.testing.assert_close([model.embed.weight, model.head.weight], [mean, mean])
    emacli.average(states, found := {})
    assert found["embed.weight"] is found["head.weight"]
    assert "ties 'embed.weight' to 'head.weight'" in refused(language_model(False).state_dict(), language_model())


def test_what_does_not_fit_is_refused_before_the_first_write():
    paths, model = run(), net()
    assert "one result" in refused(paths, model, decay=[0.99, 0.999])
    assert "bundle=True" in refused(paths, model, bundle=True) and "dtype: " in refused(paths, model, dtype="bf16")
    assert "lacks 2 keys" in refused(paths, model[:2])
    assert "inputs lack: 3.weight" in refused(paths, nn.Sequential(*model, nn.PReLU()))
    model[1].num_batches_tracked = torch.tensor(0.0)
    assert "is float32, but int64" in refused(paths, model)
    model[1], model[2] = nn.BatchNorm2d(9), nn.Linear(40, 51)
    assert "'2.weight' has shape (51, 40)" in refused(paths, model)


def test_tensors_that_cannot_be_filled():
    copying = net()
    copying.register_state_dict_post_hook(lambda _, state, *rest: state.update({"0.bias": state["0.bias"].clone()}))
    assert "a copy of '0.bias'" in refused(run(), copying)
    for output, cause in ((net().to("meta"), "not materialised"), ({"w": torch.zeros(1).expand(3)}, "expanded")):
        with pytest.raises(emacli.EmacliError, match=cause):
            emacli.average("run", output)


def test_a_late_fault_says_that_the_model_is_half_written(small_chunks):
    small_chunks(threads=1)
    states = [{"a": full(n, (999,)), "b": full(n if n < 2 else math.nan, (999,))} for n in (1, 2)]
    with pytest.raises(emacli.EmacliError, match=r"inputs\[1\]: 'b' holds NaN.*half-written"):
        emacli.average(states, {"a": torch.zeros(999), "b": torch.zeros(999)})
    with pytest.raises(emacli.EmacliError, match=r"with copy$"):
        emacli.average(states, found := {})
    assert found == {}


def test_a_dry_run_writes_nothing_and_autograd_notices_a_real_one():
    paths, model = run(), net()
    before, loss = copy_of(model), model[2].weight.square().sum()
    assert emacli.average(paths, model, dry_run=True).dry_run
    assert_same_bits(copy_of(model), before)
    emacli.average(paths, model)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    with torch.inference_mode():
        frozen = net().to(memory_format=torch.channels_last)
    emacli.average(paths, frozen)
    assert_same_bits(copy_of(frozen), copy_of(model))


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    """Inputs in memory claim a device, on which the Triton kernel runs in its interpreter."""
    pytest.importorskip("triton")
    if not torch.cuda.is_available():
        monkeypatch.setattr(Plan, "gpus", property(lambda plan: ["cpu:0"] if plan.is_in_memory else []))
        monkeypatch.setattr(devices, "wait_for", lambda _: None)
    return "cuda:0" if torch.cuda.is_available() else "cpu:0"


def test_auto_computes_where_the_inputs_are(as_if_on_a_gpu, monkeypatch):
    paths, model = run(), net().to(DEVICE)
    loaded = emacli.load(paths, device=DEVICE)
    assert emacli.average(paths, model).device == "cpu"
    assert emacli.average(loaded, "out.pt").device == as_if_on_a_gpu
    assert_same_bits(copy_of(model), torch.load("out.pt"))
    assert emacli.average(loaded, model).device == as_if_on_a_gpu
    assert emacli.average(loaded, model, device="cpu").device == "cpu"
    monkeypatch.setattr(devices, "find_spec", lambda _: None)
    report = emacli.average(loaded, model)
    assert report.device == "cpu" and "Triton is not installed" in report.notes[0]


def test_auto_carries_on_when_the_gpu_is_full(as_if_on_a_gpu, monkeypatch):
    def full_gpu(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("emacli.engine.gpu.launch.upload", full_gpu)
    loaded, found = emacli.load(series([1, 3]), device=DEVICE), {n: t.to(DEVICE) for n, t in weights(0).items()}
    for output in (found, "out.pt"):
        report = emacli.average(loaded, output)
        assert report.device == "cpu" and "out of memory" in report.notes[0]
    assert found["layer.bias"][0] == 2 == torch.load("out.pt")["layer.bias"][0]
    monkeypatch.setattr(devices, "named_device", lambda *_: as_if_on_a_gpu)
    with pytest.raises(DeviceError, match=r"out of memory.*device='cpu'"):
        emacli.average(loaded, found, device="cuda")


def test_real_ranks_under_ddp_and_fsdp2():
    script = Path(__file__).with_name("live_ranks.py")
    subprocess.run([sys.executable, script, Path.cwd()], check=True, timeout=240)
