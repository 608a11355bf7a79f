import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
from helpers import assert_close, averaged, full, load, refusal, save, series, weights

import emacli
from emacli.storage.staging import Stage


def state(step):
    torch.manual_seed(step)
    tied = torch.randn(5, 4)
    return {
        "module.a.w": torch.randn(30).bfloat16(),
        "module.emb.w": tied,
        "module.head.w": tied,
        "module.n": torch.tensor(step),
    }


def arrive(step, name="ckpt_{}.pt"):
    """The trainer saves, and keeps only its last two checkpoints."""
    shutil.copy(save("all/" + name.format(step), state(step)), "run")
    for old in sorted(Path("run").iterdir(), key=os.path.getmtime)[:-2]:
        old.unlink()


@pytest.fixture(autouse=True)
def run_folder(in_empty_folder):
    Path("run").mkdir()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"decay": 0.99},
        {"decay": 0.99, "no_debias": True, "warmup": "timm"},
        {"sigma_rel": 0.2, "start_step": 50},
        {"decay": 0.5, "per": "checkpoint", "keys": "both"},
        {"profile": "linear", "keep_prefix": True},
    ],
)
@pytest.mark.parametrize("name", ["exp7_{}.pt", "epoch_{}.pt"])
def test_watching_equals_one_average_of_everything(options, name):
    for step in (0, 100, 150, 300, 320, 500):
        arrive(step, name)
        if step != 300:
            emacli.watch("run", "live.pt", once=True, **options)
    assert_close(load("live.pt"), averaged("all", "once.pt", **options))
    result = list(load("live.pt").values())
    assert result[1].data_ptr() == result[2].data_ptr()
    assert emacli.watch("run", "live.pt", once=True, **options) is None


@pytest.mark.parametrize("renames_before_the_kill", [0, 1])
def test_a_kill_at_either_rename_loses_nothing(renames_before_the_kill, monkeypatch):
    arrive(100)
    emacli.watch("run", "live.pt", once=True, decay=0.99)
    arrive(200)
    publish, budget = Stage.publish, iter(range(renames_before_the_kill))

    def dying(*arguments):
        if next(budget, None) is None:
            raise KeyboardInterrupt
        publish(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stage, "publish", dying)
        emacli.watch("run", "live.pt", once=True, decay=0.99)
    if renames_before_the_kill:
        for path in Path("run").iterdir():
            path.unlink()
    emacli.watch("run", "live.pt", once=True, decay=0.99)
    assert_close(load("live.pt"), averaged("all", decay=0.99))


def test_following_a_live_run_into_a_folder_inside_it():
    stop, updates = threading.Event(), []
    settings = {"interval": 0.01, "stop": stop, "on_update": updates.append}
    watcher = threading.Thread(target=emacli.watch, args=("run", "run/live"), kwargs=settings)
    watcher.start()
    try:
        for count, value in enumerate([1, 2, 6], 1):
            whole = Path(save("whole.pt", weights(value))).read_bytes()
            Path(f"run/step_{count}.pt").write_bytes(whole[:300])
            time.sleep(0.05)
            Path(f"run/step_{count}.pt").write_bytes(whole)
            deadline = time.monotonic() + 30
            while len(updates) < count and time.monotonic() < deadline:
                time.sleep(0.01)
            Path(f"run/step_{count}.pt").unlink()
        with pytest.raises(emacli.EmacliError, match="another emacli watch"):
            emacli.watch("run", "run/live", once=True)
    finally:
        stop.set()
        watcher.join()
    assert load("run/live")["layer.bias"].equal(full(3)) and len(updates) == 3


def test_one_file_that_is_overwritten():
    for step, value in ((100, 1), (200, 2), (300, 6)):
        save("run/last.pt", {"model": weights(value), "step": step})
        emacli.watch("run", "live.pt", once=True)
    assert load("live.pt")["layer.bias"][0] == 3


def test_a_final_file_without_a_step_holds_nothing_up():
    series([1, 3])
    save("run/final.pt", weights(50))
    assert "final.pt" in emacli.watch("run", "live.pt", once=True).warnings[0] and load("live.pt")["layer.bias"][0] == 2


def test_an_ema_that_lags_its_file_keeps_its_own_step_once_deleted():
    for step, lag in ((100, 10), (200, 40), (300, 0)):
        for folder in ("run", "all"):
            save(f"{folder}/{step}.pt", {"ema": {"shadow": weights(step), "num_updates": step - lag}, "step": step})
        emacli.watch("run", "run/live.pt", once=True, source="ema", decay=0.99)
        Path(f"run/{step}.pt").unlink()
        assert emacli.watch("run", "run/live.pt", once=True, source="ema", decay=0.99) is None
    assert_close(load("run/live.pt"), averaged("all", source="ema", decay=0.99))


def watch_refusal(**options):
    return refusal("run", "live.pt", command=emacli.watch, once=True, **options)


def test_changed_settings_and_a_restarted_run():
    series([1, 2])
    emacli.watch("run", "live.pt", once=True, decay=0.99)
    assert "was decay 0.99, and is now decay 0.995" in watch_refusal(decay=0.995)
    series([7])
    assert "restarted" in watch_refusal(decay=0.99)


def test_somebody_elses_output_needs_force():
    series([1])
    Path("live.pt").write_text("mine")
    assert "--force" in watch_refusal()


def test_a_checkpoint_deleted_mid_read(monkeypatch):
    series([1])
    emacli.watch("run", "live.pt", once=True)
    (doomed,) = series([5], steps=[200])
    problems, usage = [], shutil.disk_usage
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda folder: Path(doomed).unlink(missing_ok=True) or usage(folder))
        assert emacli.watch("run", "live.pt", once=True, on_problem=problems.append) is None
    assert "step_200.pt: changed or deleted" in problems[0]
    series([3], steps=[300])
    emacli.watch("run", "live.pt", once=True)
    assert load("live.pt")["layer.bias"][0] == 2


def test_the_command(cli):
    assert cli("watch", "run", "-o", "live.pt", "--once").err == "No new checkpoint.\n"
    series([1, 2])
    assert cli("watch", "run", "-o", "live.pt", "--once").out == "Wrote live.pt: 2 checkpoints, up to 200\n"


@pytest.mark.parametrize("is_from_release", [False, True])
def test_a_state_keeps_the_clock_that_it_began_on(is_from_release):
    """Up to 0.2, saves that record only an epoch were counted in epochs, and the state did not say so."""

    def arrive_with_optimizer(epoch, steps):
        optimizer = {"state": {0: {"step": steps * epoch}} if steps else {}, "param_groups": []}
        save(f"run/epoch_{epoch}.pt", {"model": weights(epoch), "optimizer": optimizer})

    for epoch in (1, 2):
        arrive_with_optimizer(epoch, 0 if is_from_release else 50)
    emacli.watch("run", "live.pt", once=True, half_life=100)
    if is_from_release:
        path = Path("live.pt.watch-state")
        flag = rb", \"counts_updates\": true"
        assert flag in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(flag, b" " * len(flag)))
    for epoch in (1, 2, 3):
        arrive_with_optimizer(epoch, 50)
    report = emacli.watch("run", "live.pt", once=True, half_life=100)
    assert [row.step for row in report.inputs] == ([1, 2, 3] if is_from_release else [50, 100, 150])
