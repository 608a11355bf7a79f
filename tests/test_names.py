"""What the words and numbers in a file's name mean, and the flags that say otherwise."""

import json
from pathlib import Path

import pytest
from helpers import level, planned, refusal, save, series, weights


def run_of(names, **recorded):
    """The n-th name holds n, and the n-th of each recorded list."""
    return [
        save(f"run/{name}.pt", {"model": weights(n), **{key: values[n] for key, values in recorded.items()}})
        for n, name in enumerate(names.split())
    ]


def steps(inputs, **options):
    return [input.step for input in planned(inputs, **options).inputs]


def used(inputs, **options):
    return [input.path for input in planned(inputs, **options).inputs]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("step_500 step_1,000 step_1,500", [500, 1000, 1500]),
        ("step_1.000.000 step_1.100.000", [1_000_000, 1_100_000]),
        ("step_5e3 step_1e4 step_1.5e4", [5000, 10_000, 15_000]),
        ("m_100_acc91 m_200_acc85 m_300_acc88", [100, 200, 300]),
        ("m_100_top1_91 m_200_top1_85 m_300_top1_88", [100, 200, 300]),
        ("m_100_0.91 m_200_0.85 m_300_0.88", [100, 200, 300]),
        ("m_100_kl=9 m_200_kl=7 m_300_kl=8", [100, 200, 300]),
        ("m_100_9f3a7c1 m_200_1b2c3d4 m_300_77ab01e", [100, 200, 300]),
        ("m_100_20240301 m_200_20240302 m_300_20240303", [100, 200, 300]),
        ("m_100_1700000123 m_200_1700000456 m_300_1700000789", [100, 200, 300]),
        ("step100_loss=nan step200_loss=inf step300_loss=0.5", [100, 200, 300]),
        ("step100_loss_nan step200_loss_0.7 step300_loss_0.5", [100, 200, 300]),
        ("step100_loss_0.9 step200_loss_0.7 step300_loss_nan step400_loss_nan", [100, 200, 300, 400]),
        ("ep0-ba100-rank0 ep0-ba200-rank0 ep1-ba300-rank0", [100, 200, 300]),
        ("opt-125m_step100 opt-125m_step200 opt-125m_step300", [100, 200, 300]),
        ("random_init_step100 random_init_step200", [100, 200]),
        ("temp0.07_step100 temp0.07_step200", [100, 200]),
        ("avg_pool_100 avg_pool_200", [100, 200]),
        ("ckpt_500k ckpt_1m ckpt_1.5m", [500_000, 1_000_000, 1_500_000]),
        ("ckpt_20100000 ckpt_20100500 ckpt_20101000", [20_100_000, 20_100_500, 20_101_000]),
        ("tokens_1048576000 tokens_1572864512 tokens_2621440000", [1_048_576_000, 1_572_864_512, 2_621_440_000]),
        ("m_1048576000 m_1572864512 m_2621440000", [1_048_576_000, 1_572_864_512, 2_621_440_000]),
        ("model.100 model.200 model.1000", [100, 200, 1000]),
        ("v1.5_100 v1.5_200", [100, 200]),
    ],
)
def test_the_step_in_a_name(names, expected):
    run_of(names)
    assert steps("run") == expected


@pytest.mark.parametrize(
    "names",
    [
        "m_Jan30 m_Jan31 m_Feb01",
        "m_30-01-2024 m_31-01-2024 m_01-02-2024",
        "m_acc91 m_acc85 m_acc88",
        "m_0.91 m_0.85 m_0.88",
        "9f3a7c1d 1b2c3d4e 77ab01e5",
        "m_seed3 m_seed1 m_seed2",
        "m_1230_2359 m_1231_0800 m_0101_0900",
        "m_12-30 m_12-31 m_01-01",
    ],
)
def test_names_that_give_no_order(names):
    run_of(names)
    assert level("run") == 1
    assert "no step" in refusal("run", "x.pt", last=2)


@pytest.mark.parametrize(
    "names",
    [
        "m_1700000123 m_1700000456 m_1700000789",
        "m_20240131_235900 m_20240201_001000 m_20240201_090000",
        "m_240131_235900 m_240201_001000 m_240201_090000",
        "model_v1 model_v2 model_v10",
        "weights.08-0.91 weights.09-0.85 weights.10-0.88",
        "model_1_5000 model_2_2500 model_2_5000",
        "stage1_step500 stage1_step1000 stage2_step200",
        "phase1_epoch9 phase1_epoch10 phase2_epoch1",
        "20240131_epoch9 20240131_epoch10 20240201_epoch1",
        "model_9_91 model_10_85 model_11_88",
    ],
)
def test_the_newest_is_found_or_the_job_is_refused(cli, names):
    paths = run_of(names)
    outcome = cli("average", "run", "--last", 1, "-o", "out.pt", "--json")
    assert outcome.code or [own["path"] for own in outcome.json["inputs"]] == paths[-1:]


def test_dates_give_an_order_but_no_steps():
    run_of("m_1700000123 m_1700000456 m_1700000789")
    assert level("run", last=2) == 1.5 and "position" in planned("run").clock


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("init.pt", "untrained"),
        ("initial_0.pt", "untrained"),
        ("avg_30.pt", "already an average"),
        ("tmp_400.pt", "temporary"),
        ("scheduler_300.pt", "training state"),
        ("disc_300.pt", "helps the training"),
    ],
)
@pytest.mark.parametrize("inputs", ["run", "run/*"])
def test_what_a_name_leaves_out(name, reason, inputs):
    paths = series([1, 2, 3], "run/{}.pt")
    save(f"run/{name}", weights(50))
    report = planned(inputs)
    assert [input.path for input in report.inputs] == paths
    assert any(own.subject == f"run/{name}" and reason in own.reason for own in report.left_out)


def test_the_shells_star_is_sifted_but_a_counted_list_is_not():
    paths = [*series([1, 2, 3], "run/{}.pt"), save("run/init.pt", weights(10))]
    assert level(paths) == 2
    assert level(paths, coefficients="0.25,0.25,0.25,0.25") == level(paths[::-1]) == 4


@pytest.mark.parametrize("label", ["rank{}", "mp_{}", "tp{}"])
def test_slices_are_not_a_series(label):
    paths = [save(f"iter_200_{label.format(rank)}.pt", weights(rank)) for rank in (0, 1)]
    assert "per-rank" in refusal(paths)


@pytest.mark.parametrize(
    ("scores", "options", "best"),
    [
        ("8.0e+02 9.0e+02 nan 1.2e+03", {}, [0, 1]),
        ("8.0e+02 9.0e+02 nan 1.2e+03", {"maximize": True}, [1, 3]),
        ("1e-3 5e-4 2e-3 inf", {}, [0, 1]),
        ("-0.5 -1.5 0.1 -1.0", {}, [1, 3]),
        ("0.5 0.1 0.5 0.9", {}, [1, 2]),
    ],
)
def test_scores_in_names(scores, options, best):
    paths = run_of(" ".join(f"step={n}00-val_loss={score}" for n, score in enumerate(scores.split(), 1)))
    assert used("run", best=2, metric="val_loss", **options) == [paths[n] for n in best]


def test_a_negative_score_after_a_dash():
    paths = run_of("step100-loss--0.5 step200-loss--1.5 step300-loss-0.1")
    assert used("run", best=1, metric="loss") == [paths[1]]


def test_a_yaml_sidecar_gives_metrics():
    for path, loss in zip(series([1, 2, 4]), ("0.5", "2e-1", "0.3"), strict=True):
        Path(path).with_suffix(".yaml").write_text(f"cv_loss: {loss}\n")
    assert level("run", best=2, metric="cv_loss") == 3


@pytest.mark.parametrize("text", ['{"acc": 1}\n{"acc": 2}\n', "", "[1, 2]", '{"step": 5}', '{"epoch": 7}'])
def test_a_sidecar_that_is_not_needed_changes_nothing(text):
    series([1, 2, 3])
    Path("run/step_300.json").write_text(text)
    Path("run/best.pt").symlink_to("step_50.pt")
    assert level("run", last=2) == 2.5


def test_a_constant_is_not_a_clock():
    run_of("step_800 step_900 step_1000", steps=[5000] * 3)
    assert steps("run") == [800, 900, 1000]


def test_a_record_that_contradicts_the_names_matters_only_to_an_order():
    run_of("step_1000 step_2000 step_2500 step_3500", step=[1000, 2000, 500, 1500])
    assert level("run") == 1.5
    message = refusal("run", "x.pt", last=2)
    assert "clock may be" in message and "the names give" in message
    assert level("run", last=2, step_from=r"name:step_(\d+)") == 2.5


def test_a_record_in_other_units_than_the_names_is_a_warning():
    run_of("step_100 step_200", step=[400, 800])
    assert "the names give 100" in planned("run", decay=0.99).warnings[0]
    assert not planned("run").warnings


def test_steps_cannot_follow_the_alphabet():
    paths = series(range(1, 11), "ckpt_{}.pt", range(1, 11))
    assert "alphabetical" in refusal(sorted(paths), steps="100:1000:100", last=2)
    assert level("ckpt_*", steps="100:1000:100", last=2) == level(paths, steps="100:1000:100", last=2) == 9.5


@pytest.mark.parametrize("rule", ["key:info.seen", r"name:_n(\d+)", "key:log.-1.at"])
def test_step_from(rule):
    seen = [10, 20, 30]
    run_of("r9_n10 r7_n20 r8_n30", step=[3, 2, 1], info=[{"seen": n} for n in seen], log=[[{"at": n}] for n in seen])
    assert steps("run", step_from=rule) == seen and level("run", step_from=rule, last=2) == 1.5


def test_step_from_a_file_in_the_save():
    for n in (1, 2):
        save(f"run/checkpoint-{n}/model.safetensors", weights(n))
        Path(f"run/checkpoint-{n}/progress.json").write_text(json.dumps({"seen": 70 * n}))
    assert steps("run", step_from="key:progress.json:seen") == [70, 140]


def test_step_from_skips_a_found_file_but_not_a_named_one():
    paths = run_of("a b c", seen=[10, 20, None])
    assert level("run", step_from="key:seen") == 0.5 and "c.pt" in planned("run", step_from="key:seen").warnings[0]
    assert "no whole number for run/c.pt" in refusal(paths, "x.pt", step_from="key:seen")


@pytest.mark.parametrize(
    "rule",
    [
        "seen",
        "key:",
        "key:absent",
        "name:(",
        r"name:(\D+)",
        "key:model",
        r"name:\d+",
    ],
)
def test_a_rule_that_finds_no_step(cli, rule):
    series([1, 2])
    outcome = cli("average", "run", "--step-from", rule, "-o", "out.pt")
    assert outcome.code and "--step-from" in outcome.err


@pytest.mark.parametrize("inputs", ["run", "run/*"])
def test_a_stranger_with_a_number(inputs):
    paths = series([1, 2, 3], "run/{}.pt")
    save("run/pretrained_resnet_50.pt", weights(50))
    assert used(inputs) == paths


def test_the_pretrained_model_is_not_the_newest_save():
    paths = run_of("step_100 step_200 step_300 pretrained", step=[100, 200, 300, 500_000])
    assert used("run", last=2) == paths[1:3]


def test_an_interrupted_save_may_be_the_newest():
    paths = run_of("step_100 step_200 step_300 interrupted", step=[100, 200, 300, 350])
    assert used("run", last=2) == paths[2:]


def test_the_end_of_a_stage_is_not_the_final_save():
    paths = run_of("last_warmup_ckpt epoch_10_ckpt epoch_20_ckpt latest_ckpt")
    report = planned("run", last=2)
    assert [own.path for own in report.inputs] == paths[2:] and "last_warmup_ckpt" in report.warnings[0]


def test_the_only_series_is_never_left_out_silently():
    run_of("crop_random_100 crop_random_200 final")
    assert "crop_random_100" in planned("run").warnings[0]


def test_a_run_may_be_named_like_training_state():
    run_of("random_crop_100 random_crop_200 final")
    assert level("run") == 1


def test_an_average_loss_is_not_an_average():
    run_of("epoch1 epoch2 epoch3_avg_loss_0.3")
    assert level("run", last=2) == 1.5


def test_a_score_that_is_no_number_is_never_the_best():
    run_of("step_1 step_2 step_3", val_loss=[0.5, 0.7, float("nan")])
    assert level("run", best=1, metric="val_loss") == 0
    assert "2 of 3" in refusal("run", "x.pt", best=3, metric="val_loss")


def test_a_time_of_day_is_not_a_step():
    paths = run_of("m_20240131_at_2359 m_20240201_at_0010 m_20240201_at_0900")
    assert used("run") == paths


def test_a_models_size_is_not_an_optimizer():
    paths = run_of("opt-125m_step100 opt-125m_step200 final")
    assert used("run") == paths


def test_words_that_are_written_together():
    run_of("model_100 model_200 finalmodel")
    assert level("run", last=2) == 1.5


def test_a_last_stage_marked_swa_is_the_run_itself():
    run_of("epoch-400 epoch-450 epoch-500_swa epoch-550_swa", optimizer=[{}] * 4)
    assert level("run", last=2) == 2.5
