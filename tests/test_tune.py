import math
import os
import random
import shlex
import sys
from pathlib import Path

import pytest
import torch
from helpers import averaged, load, refusal, save, series, weights

import emacli
from emacli.tuning.reading import UnclearScore, read_score
from emacli.tuning.search import next_position, opening

SCRIPT = """
import json, struct, sys, time
data = open(sys.argv[1], "rb").read()
value = struct.unpack("<f", data[-4:])[0]
if value == 5.5:
    sys.exit("no memory left")
time.sleep(60 * (value == 4.5))
print("epoch 3 of 3\\ntop1 loss =", abs(value - 3.9), "\\x1b[0m")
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
    assert load(output)["layer.bias"][0] == 4 and result["best"]["line"].startswith("top1 loss = 0.1")
    assert sorted(os.listdir(Path(output).parent)) == ["best.safetensors", "best.safetensors.scores"]
    assert "no memory left" in next(Path(output + ".scores").glob("mean-last-2-*.log")).read_text()
    assert "<svg" in Path("r.html").read_text("utf-8")


def test_disk_use_is_bounded_and_an_interrupted_run_resumes():
    series(range(1, 7))
    calls = []

    def evaluate(path):
        calls.append(len(os.listdir(path.parent)))
        if len(calls) == 6:
            raise KeyboardInterrupt
        return distance_to(5)(path)

    with pytest.raises(KeyboardInterrupt):
        emacli.tune("run", "best.pt", evaluate, gamma="0:7:1", minimize=True)
    result = emacli.tune("run", "best.pt", evaluate, gamma="0:7:1", minimize=True, resume=True)
    assert len(calls) == 1 + 8 + 1 and max(calls) == 3 and sorted(os.listdir()) == ["best.pt", "best.pt.scores", "run"]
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
        return refusal("run", "best.pt", command=emacli.tune, evaluate=evaluate, **options)

    series([1, 2])
    assert "--minimize" in tune(lambda path: load(path)["layer.bias"][0].item())
    assert "{}" in tune("true", minimize=True)
    assert "not found" in tune("no-such-program {}", minimize=True)
    assert "every evaluation failed" in tune(lambda _: math.nan, minimize=True)
    with pytest.raises(emacli.EmacliError, match="every candidate scored 2"):
        tuned(lambda _: 2, last=2)
    assert "--trials needs" in tune(float, trials=3, minimize=True)
    assert "one evaluation" in tune(None, minimize=True)
    assert not Path("best.pt").exists()


def tuned(evaluate, inputs="run", **options):
    return emacli.tune(inputs, "best.pt", evaluate, minimize=True, force=True, **options)


@pytest.mark.parametrize(
    ("printed", "key", "score"),
    [
        ("tensor(0.5300, device='cuda:0', dtype=torch.float16, grad_fn=<MeanBackward0>)", None, 0.53),
        ("step 1 of 2\r\nnp.float32(-5.3e-1)\r\n\n", None, -0.53),
        ("\x1b[1mtop1: 53%\x1b[0m", None, 53),
        ('{"fid": 5.3, "images": 50000}\ndone in 1.2 s', "fid", 5.3),
        ('{\n "train": {"loss": 1},\n "val": {"loss": 0.53}\n}', "val.loss", 0.53),
        ("{'eval_loss': tensor(0.53), 'loss': 9}", "eval_loss", 0.53),
        ("loss 9\nloss=0.53, val_loss=7, loss_scale=2", "loss", 0.53),
        ("Acc@1 53.0 Acc@5 90.0", "Acc@1", 53),
        ("|hellaswag|1|acc|0.53|0.01|", r"hellaswag.*acc\|([\d.]+)", 0.53),
    ],
)
def test_scores_are_read(printed, key, score):
    assert read_score(printed, "", key).score == score
    assert key is None or read_score("", printed, key).score == score


@pytest.mark.parametrize(
    ("printed", "key"),
    [
        ('{"fid": 5.3, "images": 50000}', None),
        ("0.53\ndone", None),
        ("0.53\ndone in 1.2 s", None),
        ("0,53", None),
        ("loss: 0,53", "loss"),
        ("val_loss 0.53", "loss"),
        ('{"train": {"loss": 1}, "val": {"loss": 0.53}}', "loss"),
    ],
)
def test_unclear_scores_are_not_guessed(printed, key):
    with pytest.raises(UnclearScore):
        read_score(printed, "", key)


def test_an_unclear_score_stops_at_the_first_evaluation(cli):
    series([1, 2, 3])
    Path("eval.py").write_text("open('calls', 'a').write('.'); print('fid 5.3 over 100 images')")
    done = cli("tune", "run", "--last", "2,3", "--eval", f"{sys.executable} eval.py {{}}", "--minimize", "-o", "o.pt")
    assert done.code == 1 and "fid 5.3 over 100 images" in done.err and "--score" in done.err
    assert Path("calls").read_text() == "."


@pytest.mark.parametrize("beside", [False, True])
def test_the_trainers_own_ema_competes(beside):
    for step in (1, 2, 3):
        save(f"run/model_{step}.pt", weights(step) if beside else {"model": weights(step), "ema": weights(step / 2)})
        if beside:
            save(f"run/model_{step}_ema.pt", weights(step / 2))
    result = tuned(distance_to(1.4), last=[2, 3])
    assert result.best is result.stored[0] and load("best.pt")["layer.bias"][0] == 1.5


def test_scores_are_reused_only_on_request_and_for_the_same_weights():
    series([1, 2, 3, 4])
    names = []

    def evaluate(path):
        names.append(path.name)
        return distance_to(3)(path)

    for count, options in ((3, {"last": [2, 4]}), (3, {"last": [2, 4]}), (1, {"last": [2, 3, 4], "resume": True})):
        names.clear()
        tuned(evaluate, **options)
        assert len(names) == len(set(names)) == count
    series([9], steps=[100])
    result = tuned(evaluate, last=[2, 3, 4], resume=True)
    assert [candidate.reused for candidate in result.candidates] == [True, True, False]


@pytest.mark.parametrize(("option", "value"), [("sigma_rel", 0.07), ("decay", 0.999), ("half_life", 200)])
def test_a_search_finds_the_width(option, value):
    series(range(1, 65))
    lag = 64.5 - averaged("run", **{option: value})["layer.bias"][0].item()
    result = tuned(lambda path: abs(math.log(distance_to(64.5)(path) / lag)) ** 1.5, **{option: "auto"})
    assert len(result.candidates) == 7 and not result.warnings
    assert distance_to(64.5)("best.pt") == pytest.approx(lag, rel=0.1)


def test_a_search_ends_near_the_best_of_any_valley():
    rng = random.Random(0)
    for _ in range(200):
        best, skew, noise = rng.uniform(0, 1), rng.uniform(0.3, 3), rng.choice([0, 0.002])

        def loss(x, best=best, skew=skew, noise=noise):
            return (x - best) ** 2 * (skew if x > best else 1) + rng.gauss(0, noise)

        losses = {x: loss(x) for x in opening(7)}
        for _ in range(3):
            losses[x] = loss(x := next_position(losses))
        assert abs(min(losses, key=losses.get) - best) < (0.2 if noise else 0.07)


def test_a_best_at_the_edge_is_pointed_out():
    series(range(1, 9))
    assert "edge" in tuned(distance_to(5), gamma=[2, 4, 6]).warnings[0]
    assert not tuned(distance_to(6.5), gamma=[0, 2, 2, 9]).warnings


def test_lists_are_sweeps_in_average_too(cli):
    paths = series([0, 10, 20])
    report = cli("average", *paths[:2], "--coefficients", "0.3,0.7", "--coefficients", "1,0", "-o", "{}.pt", "--json")
    assert [load(output["path"])["layer.bias"][0] for output in report.json["outputs"]] == [7, 0]
    assert Path("0.3,0.7.pt").exists() and report.json["command_line"].count("--coefficients") == 2
    assert cli("average", "run", "--last", "2,3", "-o", "m-{}", "--report", "r.html").out.count("mean") == 2
    report = emacli.average("run", "{}.pt", last=[2, 3])
    assert [output.coefficients for output in report.outputs] == [[0, 0.5, 0.5], pytest.approx([1 / 3] * 3)]
    emacli.average("run", "{}.pt", profile="linear,wsm-sqrt", last=[2, 3])
    assert load("wsm-sqrt-last3.pt")["layer.bias"].equal(averaged("run", profile="wsm-sqrt")["layer.bias"])
    assert "already exists" in refusal("run", "{}.pt", last=[1, 2]) and "{}" in refusal("run", last=[1, 2])
    assert tuned(distance_to(6), paths[:2], coefficients=[[0.9, 0.1], [0.5, 0.5]]).best.name == "coefficients 0.5,0.5"


def test_a_function_is_imported_once_and_gets_state_dicts(cli):
    series(range(1, 9))
    Path("code").mkdir()
    Path("code/target.py").write_text("TARGET = 6.5")
    Path("code/score.py").write_text(
        "from target import TARGET\nprint('imported')\n"
        "def loss(state): return {'gap': (state['layer.bias'][0] - TARGET).abs(), 'count': 1}"
    )
    flags = ["--last", "2,4,8", "--eval-function", "code/score.py:loss", "--score", "gap", "--minimize", "--json"]
    done = cli("tune", "run", *flags, "-o", "best")
    assert done.json["best"]["last"] == 4 and done.err.count("imported") == 1 and load("best")["layer.bias"][0] == 6.5


def test_a_model_ends_as_the_best_whatever_the_file_is_to_hold():
    series(range(1, 9))
    model = torch.nn.ModuleDict({"layer": torch.nn.Linear(3, 2)})
    options = {"last": [2, 4, 8], "dtype": "bf16", "keys": "ema"}
    tuned(lambda own: abs(own.layer.bias[0].item() - 6.5), emacli.load("run"), model=model, **options)
    assert model.layer.weight.eq(6.5).all() and load("best.pt")["layer_ema.bias"].dtype is torch.bfloat16
