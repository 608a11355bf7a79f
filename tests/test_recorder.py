"""What a recorder does during training."""

import copy
import errno
import os
import random
import subprocess
import sys
import threading
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_bits, averaged, python, refusal
from recording import DEVICE, Net, error, online, play, power, record, walk
from safetensors.torch import load_file
from torch import nn

import emacli
from emacli.recording.moments import Interval

KEY = "layer.weight"


def names(folder="snapshots"):
    return sorted(
        path.name.removeprefix("step-").lstrip("0").removesuffix(".safetensors") for path in Path(folder).glob("step-*")
    )


def on_cpu(model):
    return {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("seed", range(20))
def test_the_recorded_weights_are_those_of_the_running_means(seed):
    generator = random.Random(seed)
    interval, count = Interval(1, generator.randint(1, 5)), generator.randint(1, 60)
    means = np.zeros((3, count))
    for step, sample in enumerate(np.eye(count), 1):
        for row, share in enumerate(interval.add(step)):
            means[row] += share * ((means[0] if row else sample) - means[row])
    moments, (mean, line, parabola) = interval.moments(), means
    stored = {"mean": mean, "trend": 2 * mean - line, "curvature": parabola - moments.slope * (line - mean)}
    for name, weights in moments.terms.items():
        np.testing.assert_allclose(weights, stored[name], atol=1e-12)
        assert weights.sum() == pytest.approx(1) and (name == "curvature" or weights.min() > -1e-12)


def test_files_and_their_sizes():
    record(walk(450))
    assert names() == ["1.base", "200.interval", "400.interval", "450.interval", "450.tail"]
    interval = load_file("snapshots/step-000000400.interval.safetensors")
    assert {name: tensor.dtype for name, tensor in interval.items()} == {
        **{f"{term}/layer.{name}": torch.float16 for term in ("mean", "trend") for name in ("weight", "bias")},
        **{f"{term}/norm.running_var": torch.float32 for term in ("mean", "trend", "weights")},
        "weights/norm.num_batches_tracked": torch.int64,
    }


def trained(make_recorder, wrap=lambda model: model):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1)).to(DEVICE)
    optimizer, wrapped, history = torch.optim.AdamW(model.parameters(), 0.01), wrap(model), []
    recorder = make_recorder(wrapped)
    for step in range(1, 161):
        optimizer.zero_grad()
        wrapped(torch.randn(16, 4, device=DEVICE)).square().mean().backward()
        optimizer.step()
        history.append(on_cpu(model))
        if recorder:
            recorder.update(step)
        if recorder and step == 90:
            with recorder.averaged(sigma_rel=0.1), torch.inference_mode():
                assert not model[0].weight.cpu().equal(history[-1]["0.weight"])
    if recorder:
        recorder.close()
    return history, (torch.rand(1).item(), torch.rand(1, device=DEVICE).item())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_the_training_and_the_random_state_are_unchanged(compiled, device):
    wrap = (lambda model: torch.compile(model, backend="eager")) if compiled else lambda model: model
    expected, draws = trained(lambda _: None, wrap)
    states = random.getstate(), np.random.get_state()[1].tolist()
    history, same_draws = trained(lambda model: emacli.Recorder(model, "snapshots", 20, device=device), wrap)
    assert_same_bits(history[-1], expected[-1])
    assert draws == same_draws and states == (random.getstate(), np.random.get_state()[1].tolist())
    found = averaged("snapshots", gamma=3)
    assert found.keys() == history[-1].keys() and found["1.num_batches_tracked"] == 160
    for name in ("0.weight", "3.weight", "1.running_var"):
        assert error(found[name], torch.stack([state[name] for state in history]), power(3)) < 0.02


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_sums_are_float32_whatever_the_model(dtype):
    states = {name: own.to(dtype) if own.is_floating_point() else own for name, own in walk(1600).items()}
    record(states, model=Net().to(DEVICE, dtype))
    assert averaged("snapshots", gamma=5)[KEY].dtype == dtype
    assert error(averaged("snapshots", gamma=5, dtype="float32")[KEY], states[KEY], power(5)) < 0.01


@pytest.mark.parametrize(("size", "offset"), [(1e-6, 0.01), (1e-4, 3), (100, 0)])
def test_tiny_and_huge_changes_survive_16_bits(size, offset):
    states = walk(1600, size=size, offset=offset) | {"norm.running_var": torch.ones(1600, 6)}
    record(states)
    assert error(averaged("snapshots", gamma=5)[KEY], states[KEY], power(5)) < 0.01


def test_complex_scalar_empty_and_strided_tensors():
    model = nn.Module()
    shapes = {"scalar": torch.zeros(()), "empty": torch.zeros(0, 3), "turned": torch.zeros(3, 5).T}
    for name, tensor in (shapes | {"wave": torch.zeros(3, dtype=torch.complex64)}).items():
        model.register_parameter(name, nn.Parameter(tensor.to(DEVICE)))
    model.register_buffer("lowest", torch.tensor(torch.inf))
    model.register_buffer("seen", torch.zeros(3, dtype=torch.bool))
    ramp = torch.arange(1.0, 101)
    states = {"scalar": ramp, "turned": ramp[:, None, None] * torch.arange(15.0).view(5, 3), "wave": ramp * (1 + 2j)}
    states |= {"lowest": torch.where(ramp > 5, 1 / ramp, torch.inf), "seen": ramp > 50}
    record(states, range(1, 101), save_every=20, model=model)
    found = averaged("snapshots", gamma=2)
    share = online(ramp, power(2)).float()
    for name in ("scalar", "turned", "wave"):
        torch.testing.assert_close(found[name], (states[name][0] * share).expand_as(found[name]), rtol=1e-3, atol=0)
    assert found["lowest"] == 0.01 and found["seen"].all() and found["empty"].shape == (0, 3)


@pytest.mark.parametrize("how", ["unfrozen", "in place", "through data", "replaced"])
def test_a_frozen_tensor_that_moves_after_all(how):
    model, values = Net().to(DEVICE), []
    start = 1 if how == "through data" else 330
    with emacli.Recorder(model, "snapshots", 100) as recorder:
        for step in range(1, 801):
            weight, change = model.frozen.weight, torch.randn(300, 40, device=DEVICE) * (step > start)
            weight.requires_grad_(how == "unfrozen" and step > start)
            if how == "replaced":
                model.frozen.weight = nn.Parameter(weight + change, requires_grad=False)
            else:
                (weight if how == "in place" else weight.data).add_(change)
            values.append(model.frozen.weight.detach().cpu().clone())
            recorder.update(step)
    assert error(averaged("snapshots", gamma=1)["frozen.weight"], torch.stack(values), power(1)) < 0.01


@pytest.mark.parametrize("seed", range(6))
def test_preemptions_never_mix_attempts_and_delete_nothing(seed):
    """Each attempt trains other weights, and some go back to a step in the middle of an interval."""
    generator, states, done, written = random.Random(seed), walk(3000), 0, set()
    recorder = model = None
    while done < 3000:
        stop = min(3000, done + generator.randrange(200, 1200))
        kept = stop if stop == 3000 else generator.randrange(done, stop) // 50 * 50
        attempt = {name: values.clone() for name, values in states.items()}
        attempt[KEY][kept:] += 5
        if recorder is None or generator.random() < 0.7:  # or else the same process goes back
            torch.manual_seed(0)
            recorder = emacli.Recorder(model := Net().to(DEVICE), "snapshots", 100)
        play(model, attempt, range(done + 1, stop + 1), recorder)
        recorder.flush()
        written |= {path.read_bytes() for path in Path("snapshots").glob("*.interval.*")}
        done = kept
    recorder.close()
    assert written <= {path.read_bytes() for path in Path("snapshots").rglob("*.interval.*")}
    assert len(list(Path("snapshots").glob("*.base.*"))) == 1
    report = emacli.average("snapshots", found := {}, gamma=4)
    assert error(found[KEY], states[KEY], power(4)) < max(0.01, 2 * report.outputs[0].fit_error) < 0.15


def test_a_new_run_sets_the_old_one_aside_whole(caplog):
    record(old := walk(400))
    record(new := walk(600, seed=1))
    assert "a new run begins, so 4 snapshot files went to" in caplog.text
    for folder, states in (("snapshots", new), ("snapshots/set-aside/1", old)):
        assert error(averaged(folder, gamma=2)[KEY], states[KEY], power(2)) < 0.02


def test_resuming_with_another_model_is_refused_and_moves_nothing():
    record(walk(400))
    before = names()
    with pytest.raises(emacli.EmacliError, match="recording of another model"):
        emacli.Recorder(nn.Linear(2, 2), "snapshots").update(201)
    assert names() == before


def test_a_tensor_that_was_trained_before_the_resume_and_is_frozen_now():
    states = walk(800)
    states[KEY][400:] = states[KEY][399]
    record(states, range(1, 401))
    torch.manual_seed(0)
    model = Net().to(DEVICE)
    model.layer.weight.requires_grad_(False)
    record(states, range(401, 801), model=model)
    assert error(averaged("snapshots", gamma=1)[KEY], states[KEY], power(1)) < 0.02


def test_weights_that_are_loaded_after_the_last_step_are_not_recorded():
    states, model = walk(450), Net().to(DEVICE)
    first = copy.deepcopy(model.state_dict())
    with emacli.Recorder(model, "snapshots", 200, every=1) as recorder:
        play(model, states, range(1, 451), recorder)
        model.load_state_dict(first)
    assert error(averaged("snapshots", gamma=20)[KEY], states[KEY], power(20)) < 0.15


@pytest.mark.parametrize("stride", [3, 64])
def test_steps_may_jump_and_repeat(stride):
    states, model = walk(3200), Net().to(DEVICE)
    with emacli.Recorder(model, "snapshots", 400) as recorder:
        for step in range(stride, 3201, stride):
            play(model, states, [step, step], recorder)
    assert error(averaged("snapshots", gamma=3)[KEY], states[KEY][:step], power(3)) < 0.004 * (2 + stride)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_is_reported_at_once_and_never_written(bad, caplog):
    states, model = walk(900), Net().to(DEVICE)
    states[KEY][449:, 0, 0] = bad
    with emacli.Recorder(model, "snapshots", 200) as recorder:
        play(model, states, range(1, 459), recorder)
        assert "NaN or an infinity in layer.weight" in caplog.text
        play(model, states, range(459, 901), recorder)
    assert len(recorder.problems) == 1
    assert error(averaged("snapshots", gamma=2)[KEY], states[KEY][:400], power(2)) < 0.02


def test_nan_in_the_first_step_moves_no_snapshot_aside():
    record(states := walk(400))
    before, model = names(), Net().to(DEVICE)
    with emacli.Recorder(model, "snapshots", 200) as recorder:
        play(model, {KEY: states[KEY] * torch.nan}, range(1, 300), recorder)
    assert len(recorder.problems) == 1 and "NaN in layer.weight" in recorder.problems[0] and names() == before


def test_closing_at_exit():
    code = "import atexit, emacli, torch; r = emacli.Recorder(torch.nn.Linear(2, 2), 'snapshots')"
    outcome = python(f"{code}; atexit.register(r.close); r.update(1); r.update(2)")
    assert not outcome.stderr and names() == ["1.base", "2.interval", "2.tail"]


@pytest.mark.parametrize("full", [range(1, 300), range(500, 700)], ids=["at the start", "later"])
def test_a_full_disk_is_reported_and_the_recording_goes_on(full, monkeypatch, caplog):
    states, model, sync = walk(1600), Net().to(DEVICE), os.fsync

    def sync_unless_full(descriptor):
        if step in full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", sync_unless_full)
    with emacli.Recorder(model, "snapshots", 200) as recorder:
        for step in range(1, 1601):
            play(model, states, [step], recorder)
            recorder.flush()
    assert "were not saved: No space left on device. The training goes on" in caplog.text
    assert len(os.listdir("snapshots")) == len(names()) == 9
    report = emacli.average("snapshots", found := {}, gamma=6)
    assert "no snapshot covers steps" in report.warnings[0] and error(found[KEY], states[KEY], power(6)) < 0.02


def test_writes_are_off_the_training_thread_and_atomic(monkeypatch):
    states, model, sync, may_finish = walk(200), Net().to(DEVICE), os.fsync, threading.Event()
    with emacli.Recorder(model, "snapshots", 100) as recorder:
        play(model, states, range(1, 100), recorder)
        recorder.flush()
        monkeypatch.setattr(os, "fsync", lambda descriptor: may_finish.wait(60) and sync(descriptor))
        play(model, states, range(100, 200), recorder)
        with pytest.raises(emacli.EmacliError) as refused:
            emacli.average("snapshots", {})
        assert names() == ["1.base"] and "no interval has been saved yet" in str(refused.value)
        may_finish.set()
    assert names() == ["1.base", "100.interval", "199.interval", "199.tail"]


def test_a_model_that_changes_shape_stops_only_the_recording():
    states, model = walk(300), Net().to(DEVICE)
    with emacli.Recorder(model, "snapshots", 200) as recorder:
        play(model, states, range(1, 251), recorder)
        model.frozen = nn.Embedding(301, 40)
        play(model, states, range(251, 301), recorder)
    assert "'frozen.weight' has changed its shape" in recorder.problems[0] and "has stopped" in recorder.problems[1]
    assert emacli.average("snapshots", {}).inputs[-1].step == 200


def test_tensors_that_are_untied_are_recorded_apart():
    states, model = walk(1600), Net().to(DEVICE)
    head = torch.cat([states[KEY][:205], -states[KEY][205:]])
    with emacli.Recorder(model, "snapshots", 100) as recorder:
        play(model, states, range(1, 206), recorder)
        model.head.weight = nn.Parameter(model.head.weight.clone())
        play(model, states | {"head.weight": head}, range(206, 1601), recorder)
    found = averaged("snapshots", gamma=4)
    assert error(found[KEY], states[KEY], power(4)) < 0.01 and error(found["head.weight"], head, power(4)) < 0.01


@pytest.mark.parametrize("resumed", [False, True])
def test_the_base_may_be_touched(resumed):
    states, model = walk(600), Net().to(DEVICE)
    if resumed:
        record(states, range(1, 201), model=model)
    with emacli.Recorder(model, "snapshots", 200) as recorder:
        play(model, states, range(1 + 200 * resumed, 300), recorder)
        recorder.flush()
        os.utime("snapshots/step-000000001.base.safetensors", (0, 0))
        play(model, states, range(300, 601), recorder)
    assert not recorder.problems and error(averaged("snapshots", gamma=2)[KEY], states[KEY], power(2)) < 0.02


def test_averaged_never_gives_another_steps_average(monkeypatch):
    def holds_an_average():
        before = on_cpu(model)
        with recorder.averaged(gamma=2) as report:
            assert on_cpu(model)[KEY].equal(before[KEY]) == (report is None)
        assert_same_bits(on_cpu(model), before)
        return report is not None

    states = walk(400)
    recorder = emacli.Recorder(model := record(states), "snapshots", 100)
    assert not holds_an_average()
    play(model, states, [1], recorder)
    assert not holds_an_average()
    play(model, states, range(2, 150), recorder)
    assert holds_an_average()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: os.close(-1))
        play(model, states, range(150, 180), recorder)
        assert not holds_an_average()
    play(model, states, range(180, 250), recorder)
    recorder.close()
    assert holds_an_average()


def test_short_averages_of_weights_that_have_settled():
    """The last steps move far less than float16 resolves of the whole way from the base."""
    states = walk(1600, size=1e-4)
    states[KEY][100:] += 1
    record(states, save_every=100)
    assert error(averaged("snapshots", half_life=20)[KEY], states[KEY], lambda _: 0.5**0.05) < 0.05


def test_tune_outlives_a_save_of_the_training():
    states, model = walk(1000), Net().to(DEVICE)
    steps = iter(range(1, 1001))

    def evaluate(path):
        play(model, states, islice(steps, 100), recorder)
        recorder.flush()
        return load_file(path)[KEY].norm().item()

    with emacli.Recorder(model, "snapshots", 100) as recorder:
        play(model, states, islice(steps, 400), recorder)
        recorder.flush()
        result = emacli.tune("snapshots", "best.safetensors", evaluate, gamma=[1, 2, 3, 4], minimize=True)
    assert result.report.inputs[-1].path.endswith("400.tail.safetensors")


def test_extra_state_is_named_as_left_out():
    class Stateful(nn.Linear):
        def get_extra_state(self):
            return {"calls": 1}

    record({}, range(1, 11), save_every=5, model=Stateful(2, 2))
    assert "_extra_state" in emacli.average("snapshots", "out.pt").warnings[0]
    assert torch.load("out.pt").keys() == {"weight", "bias"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"save_every": 0}, "save_every=0"),
        ({"save_every": 1e3}, "expected a whole number"),
        ({"every": 2000}, "more than save_every"),
        ({"model": {}}, "takes a torch module"),
        ({"folder": "s3://bucket/run"}, "writes to a disk"),
        ({"folder": "file/snapshots"}, "cannot record there"),
        ({"model": nn.Linear(2, 2, device="meta")}, "not materialised"),
        ({"model": nn.ReLU()}, "no tensors"),
    ],
)
def test_misuse_is_refused_before_or_at_the_first_step(options, message):
    Path("file").touch()
    with pytest.raises(emacli.EmacliError, match=message):
        emacli.Recorder(**{"model": Net(), "folder": "snapshots"} | options).update(1)


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_sums_on_the_host_take_no_gpu_memory():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(32))).to("cuda", torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    record({}, range(1, 41), save_every=20, model=model, device="cpu")
    assert torch.cuda.max_memory_allocated() - before <= 2 * 4 * 512 * 512


def test_real_ranks_under_ddp_and_fsdp2():
    script = Path(__file__).with_name("recording_ranks.py")
    subprocess.run([sys.executable, script], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True, timeout=280)
    assert "missing or incomplete" in refusal("fsdp")
