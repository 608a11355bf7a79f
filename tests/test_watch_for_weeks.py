"""`watch` on a job that is preempted, rolled back and restarted, with a watcher that gets killed."""

import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from helpers import assert_close, averaged, load, refusal, save, series, weights

import emacli
from emacli.storage.staging import Stage


class Job:
    """A random walk that keeps its last three saves. `expected` is what a watcher should have folded, by step."""

    def __init__(self, rng):
        self.rng, self.expected = rng, {}
        self.history = {0: {"body.weight": torch.randn(20, 10), "head.weight": torch.randn(40)}}
        self.whole = {}

    def save(self, is_cut=False):
        step = max(self.history) + 100
        self.history[step] = {name: t + 0.02 * torch.randn_like(t) for name, t in self.history[step - 100].items()}
        path = save(f"run/step_{step}.pt", self.history[step])
        self.whole[step] = self.history[step]
        if is_cut:
            os.truncate(path, self.rng.randrange(os.path.getsize(path) - 30))
            del self.whole[step]
        for old in range(100, step - 200, 100):
            self._delete(old)

    def go_back(self, saves):
        for step in sorted(self.history)[3:][-saves:]:
            del self.history[step]
            self._delete(step)

    def _delete(self, step):
        Path(f"run/step_{step}.pt").unlink(missing_ok=True)
        self.whole.pop(step, None)

    def was_seen(self):
        newest = max(self.expected, default=0)
        self.expected |= {step: state for step, state in self.whole.items() if step >= newest}


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(8))
def test_any_history_ends_as_one_average_of_what_was_folded(seed, monkeypatch):
    rng, publish = random.Random(seed), Stage.publish
    job, output = Job(rng), rng.choice(["live.pt", "live"])
    options = rng.choice([{}, {"decay": 0.995, "per": "step"}, {"sigma_rel": 0.2}])

    def look(survives=9):
        budget = iter(range(survives))

        def mortal(*arguments):
            if next(budget, None) is None:
                raise Killed
            publish(*arguments)

        with monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(Stage, "publish", mortal)
            emacli.watch("run", output, once=True, **options)
        if survives:  # the state is published first
            job.was_seen()

    for event in ["save", "save", "look", *rng.choices(["save", "cut", "back", "look", "kill"], [8, 1, 1, 4, 2], k=50)]:
        if event in ("save", "cut"):
            job.save(is_cut=event == "cut")
        elif event == "back":
            job.go_back(rng.randint(1, 3))
        else:
            look(rng.randint(0, 1) if event == "kill" else 9)
    while max(job.whole, default=0) <= max(job.expected):
        job.save()
    look()
    for step, state in job.expected.items():
        save(f"all/step_{step}.pt", state)
    assert_close(load(output), averaged("all", **options))


def look(output="live.pt", **options):
    problems = []
    emacli.watch("run", output, once=True, on_problem=problems.append, **options)
    return " ".join(problems)


def level(path="live.pt"):
    return load(path)["layer.bias"][0].item()


def test_it_waits_for_the_folder_and_passes_what_is_broken():
    assert "does not exist yet" in look()
    paths = series([1, 50, float("nan"), 3])
    os.truncate(paths[1], 100)
    Path("run/step_250.pt").symlink_to("gone")
    problems = look()
    assert level() == 2 and "step_200" in problems and "step_300" in problems


def test_a_redone_save_replaces_the_newest_and_a_longer_rollback_is_passed_over():
    series([1, 2, 3, 4])
    look()
    series([6], steps=[400])
    assert "saved again" in look() and level() == 3
    series([3.5], steps=[300])
    Path("run/step_400.pt").unlink()
    assert "went back to step 300" in look() and level() == 3
    series([8], steps=[500])
    look()
    assert level() == 4


def test_a_restart_shows_in_a_small_head():
    backbone = {f"blocks.{n}.weight": torch.randn(4) for n in range(200)}
    for steps in ((100, 200), (100, 200, 300)):
        shutil.rmtree("run", ignore_errors=True)
        for step in steps:
            save(f"run/step_{step}.pt", backbone | {"blocks.77.gate": torch.randn(2)})
        if len(steps) == 2:
            look()
    assert "restarted" in refusal("run", "live.pt", command=emacli.watch, once=True)


def test_several_settings_as_bundles():
    for step in (1, 2, 3):
        for folder in ("run", "all"):
            save(f"{folder}/ckpt_{step}.pt", {"model": weights(step), "step": step})
        look("live-{}.pt", decay="0.5,0.9", bundle=True)
        Path(f"run/ckpt_{step - 1}.pt").unlink(missing_ok=True)
    for decay in (0.5, 0.9):
        assert load(f"live-{decay}.pt")["step"] == 3
        assert_close(load(f"live-{decay}.pt")["model"], averaged("all", decay=decay))


def test_the_remedy_for_a_refusal_is_accepted():
    series([1])
    look()
    save("run/step_200.pt", weights(3) | {"layer.bias": torch.full((2,), float("nan"))})
    assert "with copy" in look()
    look(copy="layer.bias")
    assert load("live.pt")["layer.weight"][0, 0] == 2
