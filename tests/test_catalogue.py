"""Trainer files, --trainer, and the explanation of what was decided."""

import re
from pathlib import Path

import pytest
from helpers import ROOT, extracted, level, planned, refusal, save, series, weights
from trainer_runs import hf_trainer, olmo_core

import emacli
from emacli.recognise import catalogue

PAGE = (ROOT / "docs" / "trainers.md").read_text("utf-8")
EXCHANGED = {"state_dict": weights(2), "ema_state_dict": weights(1), "meta": {"iter": 5}}


def trainer(text):
    Path("mine.toml").write_text(text)
    return "mine.toml"


def ema(path, **options):
    return extracted(path, **options)["layer.bias"][0]


def test_the_documented_example():
    for n, name in enumerate("cba", 1):
        nets = {"student": weights(n), "teacher": weights(10 * n)}
        save(f"run/{name}.pt", {"nets": nets, "progress": {"seen": 7 * n, "scores": {"wer": n}}})
    save("run/warmup_1.pt", weights(50))
    file = trainer(re.search(r"```toml\n(.*?)```", PAGE, re.S)[1])
    assert level("run", trainer=file, last=2) == 2.5
    assert level("run", trainer=file, source="ema", best=2, metric="wer") == 15
    report = planned("run", trainer=file)
    assert report.trainer == "my-loop" and [input.step for input in report.inputs] == [7, 14, 21]


def test_every_field_is_documented():
    fields = {*catalogue.FIELDS, *catalogue.TOP_FIELDS, *catalogue.RULE_FIELDS}
    assert fields <= set(re.findall(r"`\[*(\w+)\]*`", PAGE))


def test_a_trainer_by_name_or_none():
    plain = save("plain.pt", EXCHANGED)
    signed = save("signed.pt", EXCHANGED | {"meta": {"iter": 5, "mmengine_version": "0.10"}})
    assert ema(signed) == ema(plain, trainer="mmengine") == ema(plain, trainer="MMEngine") == 2
    assert ema(plain) == ema(signed, trainer="none") == 1


@pytest.mark.parametrize("name", catalogue.built_in())
def test_any_trainer_may_be_forced_on_a_plain_run(name):
    series([1, 3])
    assert level("run", trainer=name) == 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("swapped = true", 2),
        ('swapped = "meta.iter"', 2),
        ('swapped = "!meta.iter"', 1),
        ('swapped = ["meta.absent", "meta.iter"]', 2),
        ('extends = "mmengine"', 2),
        ('[[variant]]\nwhen = ["meta.iter"]\nswapped = true', 2),
        ('[[variant]]\nwhen = ["!meta.iter"]\nswapped = true', 1),
        ('raw = "ema_state_dict"\nema = "state_dict"', 2),
    ],
)
def test_a_file_says_where_the_ema_is(text, expected):
    assert ema(save("a.pt", EXCHANGED), trainer=trainer(text)) == expected


@pytest.mark.parametrize(("beside", "expected"), [("step_300.pt", 2.5), ("absent", 2)])
def test_leave_out_only_beside_a_neighbour(beside, expected):
    series([1, 2, 3])
    assert level("run", trainer=trainer(f'[[leave_out]]\nfiles = "step_100.*"\nbeside = "{beside}"')) == expected


def test_a_trainer_file_in_the_run_folder_is_ignored():
    save("run/step_1.pt", EXCHANGED)
    Path("run/trainer.toml").write_text("swapped = true")
    assert level("run") == 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("step = ", "not a TOML file"),
        ('stepp = "a"', "no field 'stepp'"),
        ("step = 5", "'step' must be"),
        ("step = [5]", "must hold text"),
        ('step = "name:("', "not a regular expression"),
        ('extends = "nothing"', "extends 'nothing'"),
        ('python = "my_function"', "does not have"),
        ("variant = [1]", "expected a table"),
        ('[[variant]]\nname = "x"', "no field 'name'"),
        ('[[leave_out]]\nreason = "x"', "needs 'files'"),
        ('unit = "tokens"', "'unit' must be steps or images"),
        ('raw = "modle"', "modle"),
        ('swapped = "true"', "'swapped' must be true or false, without quotes"),
        ('[[variant]]\nswapped = "False"', "'swapped' must be true or false"),
        ('only_average = "true"', "'only_average' must be true or false, without quotes, but it is 'true'"),
        ("fixed_decay = 999.0", "between 0 and 1"),
    ],
)
def test_a_bad_trainer_file(text, words):
    series([1, 3])
    assert words in refusal("run", trainer=trainer(text))


def student_and_teacher(teacher_from=1):
    for n in (1, 2, 3):
        nets = {"student": weights(n)} | ({"teacher": weights(10 * n)} if n >= teacher_from else {})
        save(f"run/step_{n}.pt", {"nets": nets, "progress": {"seen": 7 * n, "is_swapped": False}})


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('step = "progress.sene"', "step = 'progress.sene' matches nothing in the checkpoints. Did you mean 'seen'?"),
        ('epoch = "progress.round"', "are seen, is_swapped"),
        ('step = "progress"', "is not a number"),
        ("step = 'name:iter_(\\d+)'", "matches nothing"),
        ('step = "state.json:step"', "matches nothing"),
        ('ema = "nets.slow"', "nets.slow"),
        ('swapped = "progress.swapped"', "is_swapped"),
        ('metrics = "progres"', "Did you mean 'progress'?"),
    ],
)
def test_a_path_that_matches_nothing(line, words):
    student_and_teacher()
    file = trainer(f'raw = "nets.student"\n{line}')
    assert words in refusal("run", trainer=file)
    with pytest.raises(emacli.EmacliError, match=r"mine\.toml"):
        emacli.inspect("run/step_1.pt", trainer=file)


def test_a_path_need_not_be_in_every_save():
    student_and_teacher(teacher_from=3)
    file = trainer('raw = "nets.student"\nema = "nets.teacher"\nswapped = "progress.is_swapped"\nmetrics = "scores"')
    assert level("run", trainer=file) == 2
    assert level("run", trainer=file, source="ema", last=1) == 30
    assert level("run/step_[12].pt", trainer=file) == 1.5
    assert "nets.teacher" in refusal("run/step_[12].pt", trainer=file, source="ema")


def test_an_unknown_trainer_lists_the_known(cli):
    outcome = cli("average", *series([1, 3]), "--trainer", "lightening", "-o", "out.pt")
    assert outcome.code and "--trainer" in outcome.err and "lightning" in outcome.err


def test_two_signatures_that_disagree():
    state = {"model": weights(1), "model_args": {"n": 1}, "iter_num": 400, "batch_idx_train": 100}
    message = refusal(save("a.pt", state))
    assert "nanoGPT" in message and "icefall" in message
    assert emacli.inspect("a.pt", trainer="nanogpt").checkpoint.step == 400


def test_explain_gives_evidence_and_overrides(cli):
    hf_trainer(Path("run"))
    result = cli("inspect", "run", "--explain", "--json").json
    decisions = {own["question"]: own for own in result["decisions"]}
    for question, strength, evidence, flag in [
        ("trainer", "signature", "trainer_state.json", "--trainer"),
        ("clock", "signature", "300", "--step-from"),
        ("raw set", "structure", "only network", "--source"),
    ]:
        own = decisions[question]
        assert own["strength"] == strength and evidence in own["evidence"] and flag in own["flag"]
    left_out = {own["subject"]: own["reason"] for own in result["left_out"]}
    assert "final model" in left_out["run/model.safetensors"]
    assert "training state" in left_out["run/checkpoint-300/optimizer.pt"]
    text = " ".join(cli("inspect", "run", "--explain").out.split())
    assert "override with --trainer" in text and all(subject in text for subject in left_out)
    assert "override with" not in cli("inspect", "run").out


def test_explain_shows_a_flag_as_stated(cli):
    for n in (1, 2):
        save(f"run/{n}.pt", {"net": weights(n), "info": {"seen": 10 * n}})
    result = cli("inspect", "run", "--step-from", "key:info.seen", "--explain", "--json").json
    (clock,) = (own for own in result["decisions"] if own["question"] == "clock")
    assert clock["strength"] == "stated" and "info.seen" in clock["evidence"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_none_turns_off_a_trainers_file_rules():
    olmo_core(Path("run"))
    assert (level("run"), level("run", trainer="none")) == (2, 1.5)
