"""What the commands do with a recorder's folder."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_same_bits, averaged, refusal, series
from recording import Net, error, online, power, record, walk
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import emacli
from emacli.profiles.schedules import gamma_for

KEY, STEPS = "layer.weight", 3200
STATES = walk(STEPS)
PINNED = Path(__file__).parent / "data" / "recording-1"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recording")
    return folder, record(STATES, folder=folder).cpu()


@pytest.fixture
def model(original):
    shutil.copytree(original[0], "snapshots")
    return original[1]


def debiased(decay):
    return lambda step: decay * (1 - decay ** (step - 1)) / (1 - decay**step)


@pytest.mark.parametrize(
    ("options", "decay", "bound"),
    [
        *(({"sigma_rel": width}, power(gamma_for(width)), bound) for width, bound in ((0.02, 0.03), (0.1, 0.004))),
        ({"gamma": 0}, power(0), 0.002),
        ({}, power(0), 0.003),
        ({"decay": 0.999}, debiased(0.999), 0.003),
        ({"decay": 0.999, "no_debias": True}, lambda step: 0.999, 0.003),
        ({"half_life": 100}, debiased(0.5**0.01), 0.015),
    ],
)
@pytest.mark.parametrize("end", [STEPS, 2000])
def test_any_profile_at_any_save(model, options, decay, bound, end):
    report = emacli.average("snapshots", found := {}, to_step=end + 30, **options)
    assert sum(report.outputs[0].coefficients) == pytest.approx(1)
    miss = error(found[KEY], STATES[KEY][:end], decay)
    assert miss < bound * (1 if end == STEPS else 10) and bool(report.warnings) == (miss > 0.2)
    assert not options or miss < 1.3 * report.outputs[0].fit_error
    assert report.warnings or error(found["norm.running_var"], STATES["norm.running_var"][:end], decay) < 12 * bound
    assert found["norm.num_batches_tracked"] == end and found["head.weight"].equal(found[KEY])
    frozen = ("frozen.weight", "mask", "norm.weight", "norm.running_mean")
    assert_same_bits({name: found[name] for name in frozen}, {name: model.state_dict()[name] for name in frozen})
    Net().load_state_dict(found)


def test_selections(model):
    values = STATES[KEY]
    assert error(averaged("snapshots", last=3)[KEY], values[-600:], power(0)) < 0.015
    assert_same_bits(averaged("snapshots", from_step=2600), averaged("snapshots", last=3))
    assert error(averaged("snapshots", gamma=2, start_step=1000)[KEY], values[1000:], power(2)) < 0.004
    late = values[-200:].mean(0) * 0.75 + values[-400:-200].mean(0) * 0.25
    assert (averaged("snapshots", last=2, coefficients=[0.25, 0.75])[KEY] - late).norm() < 0.03 * (
        values[-1] - late
    ).norm()
    assert "lies before step 2,601" in emacli.average("snapshots", {}, gamma=2, last=3).warnings[0]
    assert averaged("snapshots", gamma=2, module="layer")["weight"].equal(averaged("snapshots", gamma=2)[KEY])
    assert averaged("snapshots", exclude=["layer.*", "head.*", "norm.*"]).keys() == {"frozen.weight", "mask"}
    assert averaged("snapshots", copy="layer.bias")["layer.bias"].equal(STATES["layer.bias"][-1])
    copied = averaged("snapshots", gamma=2, to_step=400, buffers="copy")["norm.running_var"]
    assert copied.equal(STATES["norm.running_var"][399])


def test_every_way_in_gives_the_same_bits(model, cli, kernel):
    expected = averaged("snapshots", sigma_rel=0.1)
    for inputs in (
        "snapshots/",
        "snapshots/*.safetensors",
        sorted(Path("snapshots").iterdir()),
        emacli.load("snapshots"),
    ):
        emacli.average(inputs, live := Net(), sigma_rel=0.1)
        assert_same_bits(live.state_dict(), expected)


def test_sweeps_folders_and_reports(model, cli):
    Path("snapshots/config.json").write_text("{}")
    outcome = cli("average", "snapshots", "--sigma-rel", "0.1", "-o", "merged", "--report", "page.html")
    assert outcome.code == 0 and not outcome.err and "3,200" in outcome.out and "trend" in Path("page.html").read_text()
    assert Path("merged/config.json").exists()
    emacli.average("snapshots", "w{}.safetensors", sigma_rel=[0.05, 0.1])
    assert load_file("w0.1.safetensors")[KEY].equal(load_file("merged/model.safetensors")[KEY])


def test_a_missing_snapshot_shows_in_the_fit_error(model):
    whole = emacli.average("snapshots", {}, gamma=4).outputs[0].fit_error
    Path("snapshots/step-000002800.interval.safetensors").unlink()
    report = emacli.average("snapshots", found := {}, gamma=4)
    assert report.warnings == ["no snapshot covers steps 2,601 to 2,800, so the others take their weight"]
    assert report.outputs[0].fit_error > 5 * whole
    assert error(found[KEY], STATES[KEY], power(4)) == pytest.approx(report.outputs[0].fit_error, rel=0.3)


@pytest.mark.parametrize("end", [None, 2000])
def test_tune_finds_the_width(model, end):
    wanted = online(STATES[KEY][:end], power(gamma_for(0.08)))
    options = {"model": Net(), "sigma_rel": "auto", "minimize": True, "to_step": end}
    result = emacli.tune(
        "snapshots", "best.pt", lambda net: (net.layer.weight - wanted).square().sum().item(), **options
    )
    assert result.best.value == pytest.approx(0.08, rel=0.15)
    assert result.baseline.name == ("newest interval's mean" if end else "newest checkpoint")
    if not end:
        assert result.baseline.score == pytest.approx((STATES[KEY][-1] - wanted).square().sum().item())


def test_inspect(model, cli):
    result = emacli.inspect("snapshots", tensors="layer.*", stats=True)
    assert (result.checkpoint.step, len(result.series.members), result.series.problems) == (STEPS, 17, [])
    assert result.checkpoint.tensors[0].norm == pytest.approx(STATES[KEY][-1].norm().item(), rel=1e-5)
    assert "emacli average snapshots --sigma-rel 0.1" in cli("inspect", "snapshots", "--explain").out


def test_a_recording_is_never_mixed_with_checkpoints(model):
    Path("run").mkdir()
    Path("snapshots").rename("run/snapshots")
    assert "Name its recording, run/snapshots" in refusal("run")
    checkpoints = series([1, 3])
    report = emacli.average("run", found := {})
    assert found["layer.bias"][0] == 2 and "a recording" in report.notes[0]
    assert "with no other input" in refusal([*checkpoints, "run/snapshots"])
    assert "means nothing without the others" in refusal("run/snapshots/*.interval.*")
    assert "a recording" in refusal("run/snapshots", command=emacli.extract_ema)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decay": 0.9, "per": "checkpoint"}, "--per checkpoint: not for a recording"),
        ({"gamma": 2, "stored_decay": 0.99}, "--stored-decay: not for a recording"),
        ({"source": "ema"}, "--source: not for a recording"),
        ({"every": 400}, "would leave holes"),
        ({"to_step": 100}, "the first interval of snapshots ends at step 200"),
        ({"to_step": 400, "copy": "layer.bias"}, "raw weights only at its last save"),
        ({"coefficients": [1, 2]}, "2 values for 16 intervals"),
        ({"exclude": "absent"}, "matches no tensor"),
    ],
)
def test_options_that_cannot_apply(model, options, message):
    assert message in refusal("snapshots", **options)


def rewrite(path, **changes):
    with safe_open(path, "pt") as file:
        changed = json.loads(file.metadata()["emacli.recording"]) | changes
    save_file(
        {name: own.clone() for name, own in load_file(path).items()}, path, {"emacli.recording": json.dumps(changed)}
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut short"),
        (lambda path: path.write_bytes(b""), "cut short"),
        (lambda path: path.rename(str(path).replace("1000", "1100")), "Give it that name again"),
        (lambda path: rewrite(path, format=2), "needs a newer emacli"),
        (lambda path: rewrite(path, first=700), "cover the same steps"),
        (lambda path: rewrite(path, steps=[1]), "does not describe a mean"),
        (lambda path: rewrite(path, terms=3), "not laid out as its format requires"),
        (lambda path: next(path.parent.glob("*.base.*")).unlink(), "base snapshot is missing"),
    ],
)
def test_damage(model, damage, message):
    damage(Path("snapshots/step-000001000.interval.safetensors"))
    assert message in refusal("snapshots", gamma=2)


def test_a_missing_newest_interval_is_named(model):
    Path("snapshots/step-000003200.interval.safetensors").unlink()
    assert "step 3,200 is missing" in emacli.average("snapshots", {}).warnings[0]


def test_no_snapshot_is_overwritten(model):
    assert "input" in refusal("snapshots", "snapshots/step-000003000.interval.safetensors", to_step=400, force=True)


def test_a_snapshot_of_another_run_is_left_out(model):
    rewrite("snapshots/step-000003200.interval.safetensors", run="other")
    report = emacli.average("snapshots", {}, gamma=2)
    assert "from another run" in report.warnings[0] and report.inputs[-1].step == 3000


@pytest.mark.parametrize("folder", ["one-rank", "two-ranks"])
def test_format_1_opens(folder):
    """Each holds 100 steps of a weight that was `step ** 2 / 1000` times 1 to 6, a counter and a frozen tensor."""
    found = averaged(PINNED / folder, gamma=3)
    level = online(torch.arange(1.0, 101) ** 2 / 1000, power(3)).float()
    torch.testing.assert_close(found["weight"], level * torch.arange(1.0, 7).view(3, 2), rtol=1e-3, atol=0)
    assert found["count"] == 100 and found["bias"].tolist() == [7, 8, 9]
