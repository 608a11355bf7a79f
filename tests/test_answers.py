"""A refusal ends with whole commands, and the API's error carries them as data."""

import ast
import os
import pickle
import random
from pathlib import Path

import pytest
import torch
from helpers import FLAG, ROOT, full, run_answers, run_offered, save, series, shell_words, weights

import emacli
from emacli.base.answers import Change
from emacli.base.spelling import as_flag, option, spelled
from emacli.base.threads import in_background
from emacli.engine.messages import decode, encode
from emacli.pipeline.answers import Call


def refused(function, *arguments, **options):
    with pytest.raises(emacli.EmacliError) as error:
        function(*arguments, **options)
    return error.value


def answers(changes, command="average", inputs=("run",), output="out.pt", **options):
    call, error = Call(), emacli.EmacliError("which?", *changes)
    call.remember(command, inputs, output, options)
    call.answer(error)
    return error.answers


@pytest.mark.parametrize(
    ("given", "flag", "keyword"),
    [
        (("source", "ema"), "--source ema", "source='ema'"),
        (("force", True), "--force", "force=True"),
        (("steps",), "--steps", "steps"),
        (("output",), "-o", "output"),
        (("evaluate",), "--eval", "evaluate"),
        (("stored_decay", 0.995), "--stored-decay 0.995", "stored_decay=0.995"),
        (("steps", [1, 2]), "--steps 1,2", "steps=[1, 2]"),
        (("copy", "* --force"), "--copy '* --force'", "copy='* --force'"),
        (("report", Path("a\nb")), "--report $'a\\012b'", "report='a\\nb'"),
    ],
)
def test_both_spellings(given, flag, keyword):
    with spelled(as_flag):
        assert option(*given) == in_background(option, *given).result() == flag
    assert option(*given) == keyword


def test_the_users_text_is_never_respelled():
    assert str(refused(emacli.average, "a --force b.pt", "out.pt")).startswith("a --force b.pt: ")


def test_a_command_keeps_every_flag(cli):
    emacli.average(series([1, 2]), "out.pt")
    done = cli("average", "run", "--decay=0.99", "--copy", "*.bias", "--copy", "layer.b*", "-oout.pt", "--json", "-q")
    assert run_offered(done) == [
        "emacli average run --decay 0.99 --copy '*.bias' --copy 'layer.b*' --force -o out.pt --json --quiet"
    ]
    assert run_offered(cli("watch", "run", "-o", "out.pt", "--once", "--interval", "5")) == [
        "emacli watch run --once --interval 5.0 --force -o out.pt"
    ]
    done = cli(
        "tune", "run", "--last", "1,2", "--eval", "sh -c 'cksum < $0 | cut -c-5' {}", "--minimize", "-o", "out.pt"
    )
    assert "sh -c 'cksum < $0 | cut -c-5' {}" in shell_words(*run_offered(done))


@pytest.mark.skipif(os.name == "nt", reason="Windows allows few of these names")
@pytest.mark.parametrize(
    "name", ["a b", 'it\'s "so"', "-x", "a\nemacli b", "$(touch x);`touch y`", "\x1b[2J'!\t7", "é\u2028", "[1]*"]
)
def test_paths_stay_text(name, cli):
    save(f"{name}.pt", {"model": weights(1), "ema": weights(2)})
    save(f"{name}-out.pt", weights(0))
    (command,) = run_offered(cli("extract-ema", "-o", f"{name}-out.pt", "--", f"{name}.pt"))
    path = "./" * name.startswith("-") + f"{name}.pt"
    assert shell_words(command) == ["emacli", "extract-ema", path, "--force", "-o", f"{name}-out.pt"]
    assert len(os.listdir()) == 2


def test_credentials_are_in_the_data_alone():
    url = "https://me:secret@127.0.0.1/a.pt?token=secret"
    evaluate = "score http://me:secret@127.0.0.1/data {}"
    (answer,) = answers([Change("replace it", {"force": True})], "tune", [url], evaluate=evaluate)
    assert answer.inputs == [url] and "secret" not in answer.command + repr(answer)


def test_the_error_carries_whole_calls():
    emacli.average(series([1, 2]), "out.pt")
    error = refused(emacli.average, iter(["run"]), Path("out.pt"), last=2, progress=(progress := lambda *_: None))
    (answer,) = error.answers
    assert isinstance(answer, emacli.Answer) and (answer.inputs, answer.output) == (["run"], Path("out.pt"))
    assert answer.options == {"last": 2, "progress": progress, "force": True}
    assert error.__notes__ == ["answers[0]: replace it (force=True)"]
    run_answers(error)
    copy = pickle.loads(pickle.dumps(error))
    assert str(copy) == str(error) and copy.answers[0].options == {"last": 2, "force": True}


def test_objects_are_passed_through():
    emacli.average(series([1, 2]), "out.pt")
    states, loaded = [weights(1), torch.nn.ModuleDict({"layer": torch.nn.Linear(3, 2)})], emacli.load("run")
    for inputs, command in ((states, None), ([loaded], "emacli average run --force -o out.pt")):
        error = refused(emacli.average, inputs, "out.pt")
        (answer,) = error.answers
        assert list(map(id, answer.inputs)) == list(map(id, inputs)) and answer.command == command
        run_answers(error)
        assert pickle.loads(pickle.dumps(error)).answers == ()
    run_answers(
        refused(emacli.tune, "run", "out.pt", lambda _: random.random(), last=[1, 2], minimize=True), emacli.tune
    )


def test_other_inputs():
    changes = [Change(name, inputs=[f"-{name}/*.pt"]) for name in "abcde"]
    assert [answer.command for answer in answers(changes, last=2)] == [
        f"emacli average './-{name}/*.pt' --last 2 -o out.pt" for name in "abcd"
    ]
    assert answers(changes, "inspect", output=None)[0].command == "emacli inspect './-a/*.pt'"
    assert answers(changes, "load", output=None)[0].command is None
    assert not answers(changes, "watch") and not answers(changes, coefficients="0.5,0.5")


def test_only_what_the_command_takes_is_offered():
    assert not answers([Change("", {"last": 2})], "extract-ema")
    assert not answers([Change("", {"per": "checkpoint"})], decay=0.9, stored_decay=0.9)
    assert not answers([Change("", {"last": 2})], last="2")
    assert answers([Change("", {"last": None})], last=2)[0].command == "emacli average run -o out.pt"


def test_changes_travel_between_ranks():
    change = Change("the other run", {"last": None, "copy": ["a"]}, ["b/*.pt"])
    assert decode(encode([change])) == [change]


@pytest.mark.parametrize(
    ("flags", "offered"),
    [
        ("run --decay 0.1", ["--per checkpoint", "--per step"]),
        ("run --decay 0.001", ["--decay 0.999 --per step", "--per checkpoint", "--per step"]),
        ("run --decay 0,999", ["--decay 0.999"]),
        ("run --decay 0.99,0.999", ["-o 'out-{}.pt'"]),
        ("run --decay 0.99 --gamma 1", ["run --decay 0.99 -o", "run --gamma 1 -o"]),
        ("run --format dcp", ["-o out/"]),
        ("run --distributed", ["run -o"]),
        ("run --device cuda:99", ["--device cpu"]),
        ("run --lora product", ["run -o"]),
        ("run --ema-suffix _2", ["--keys ema", "--keys both"]),
        ("run --minimize --maximize", ["run --minimize -o", "run --maximize -o"]),
        ("run/step_100.pt more.pt", ["--missing copy"]),
        ("run/step_100.pt whole.pt", ["--copy layer.bias"]),
        ("large.pt --dtype float16", ["--dtype float32"]),
    ],
)
def test_refusals_that_options_settle(flags, offered, cli):
    series([1, 2])
    save("more.pt", weights(3) | {"head": full(1)})
    save("whole.pt", weights(3) | {"layer.bias": full(1, dtype=torch.int64)})
    save("large.pt", weights(1e6))
    commands = run_offered(cli("average", *flags.split(), "-o", "out.pt"))
    assert all(text in command for text, command in zip(offered, commands, strict=True))


def calls(node, within_function=False):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Call) and isinstance(child.func, ast.Name):
            yield child, within_function
        yield from calls(child, within_function or isinstance(child, ast.FunctionDef | ast.Lambda))


def test_no_refusal_fixes_a_spelling():
    """`refusal` checks the messages that a test reaches. This reads them all."""
    fixed = []
    for path in (ROOT / "emacli").rglob("*.py"):
        for call, within_function in calls(ast.parse(path.read_text("utf-8"))) if path.parent.name != "cli" else ():
            texts = [str(node.value) for node in ast.walk(call) if isinstance(node, ast.Constant)]
            is_literal = call.func.id.endswith(("Error", "Change")) and any(map(FLAG.search, texts))
            if is_literal or (call.func.id == "option" and not within_function):
                fixed.append(f"{path.relative_to(ROOT)}:{call.lineno}")
    assert not fixed, " ".join(fixed)
