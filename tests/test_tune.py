import os
import shlex
import sys
from pathlib import Path

import pytest
from helpers import load, refusal, save, series, weights

import emacli

SCRIPT = """
import json, struct, sys, time
data = open(sys.argv[1], "rb").read()
value = struct.unpack("<f", data[-4:])[0]
if value == 5.5:
    sys.exit("no memory left")
time.sleep(60 * (value == 4.5))
print("epoch 3 of 3; top1 loss =", abs(value - 3.9), "\\x1b[0m")
"""


def distance_to(target):
    return lambda path: abs(load(path)["layer.bias"][0].item() - target)


def test_a_command_with_failures_and_an_awkward_path(cli):
    series(range(1, 7))
    Path("eval.py").write_text(SCRIPT)
    output = "it's a $(dir); [x]/best.safetensors"
    flags = ["--last", "2:6:1", "--eval", f"{shlex.quote(sys.executable)} eval.py {{}}", "--timeout", "2", "--minimize"]
    result = cli("tune", "run", *flags, "-o", output, "--json", "--report", "r.html").json
    assert [c["error"] for c in result["candidates"]] == [
        "exit status 1: no memory left",
        None,
        "timed out after 2 s",
        None,
        None,
    ]
    assert (result["best"]["last"], result["best"]["gain"]) == (5, pytest.approx(2))
    assert load(output)["layer.bias"][0] == 4 and os.listdir(Path(output).parent) == ["best.safetensors"]
    assert "<svg" in Path("r.html").read_text("utf-8")


def test_disk_use_is_bounded_and_an_interrupted_run_resumes():
    series(range(1, 7))
    calls = []

    def evaluate(path):
        calls.append(len(list(path.parent.parent.rglob("*.pt"))))
        if len(calls) == 6:
            raise KeyboardInterrupt
        return distance_to(5)(path)

    with pytest.raises(KeyboardInterrupt):
        emacli.tune("run", "best.pt", evaluate, gamma="0:7:1", minimize=True)
    result = emacli.tune("run", "best.pt", evaluate, gamma="0:7:1", minimize=True)
    assert len(calls) == 1 + 8 + 1 and max(calls) == 3 and sorted(os.listdir()) == ["best.pt", "run"]
    emacli.average("run", "same.pt", gamma=result.best.value)
    assert result.best.value == 4 and Path("same.pt").read_bytes() == Path("best.pt").read_bytes()


def test_the_baseline_can_win():
    result = emacli.tune(series([1, 2, 3]), "best.pt", distance_to(0), last=[2, 3], maximize=True)
    assert result.best is result.baseline and load("best.pt")["layer.bias"][0] == 3 and result.warnings


def test_a_greedy_soup():
    paths = [
        save(f"{name}.pt", {"model": weights(value), "step": 9})
        for name, value in zip("abcd", (9, 4, 7, 3), strict=True)
    ]
    result = emacli.tune(paths, "soup.pt", distance_to(5.3), greedy=True, minimize=True, report="r.html")
    assert [input.path for input in result.report.inputs] == ["b.pt", "c.pt"] and load("soup.pt")["layer.bias"][
        0
    ] == 5.5


def test_refusals():
    def tune(evaluate, **options):
        return refusal("run", "best.pt", command=lambda *given: emacli.tune(*given, evaluate, **options))

    series([1, 2])
    assert "--minimize" in tune("true {}")
    assert "{}" in tune("true", minimize=True)
    assert "not found" in tune("no-such-program {}", minimize=True)
    assert "every evaluation failed" in tune(lambda _: float("nan"), minimize=True)
