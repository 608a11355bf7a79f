"""The clock, repeats, discovery and selection."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import averaged, level, planned, refusal, save, series, weights

import emacli


def steps(inputs, **options):
    return [input.step for input in planned(inputs, **options).inputs]


def test_order_is_never_alphabetical_or_by_time():
    paths = series([1, 2], "step_{}.pt", [9000, 10000])
    os.utime(paths[1], (1, 1))
    assert level(sorted(paths), last=1) == level("step_*.pt", last=1) == level(".", last=1) == 2


@pytest.mark.parametrize(
    "name",
    [
        "model{}.pt",
        "run7_ckpt_{}.pt",
        "epoch=3-step={}-val_loss=0.{0}.ckpt",
        "loss0.5{0}_iter_{0}.pth",
        "sd15_v2-step{:08}.safetensors",
        "{}steps_lr3e-4.PT",
        "checkpoint-{}/model.safetensors",
        "run_1000steps/ckpt_{}.pth.tar",
        "größe [a] {}.pt",
    ],
)
def test_steps_in_names(name):
    paths = [save(name.replace("{}", "{0}").format(step), weights(step)) for step in (1000, 90, 200)]
    assert steps(paths) == [90, 200, 1000]


@pytest.mark.parametrize(
    "names",
    [
        "ep1_acc71 ep2_acc75 ep3_acc73",
        "epoch1_loss900 epoch2_loss500 epoch3_loss300",
        "model_epoch1_235000 model_epoch2_235900 model_epoch3_000800",
        "epoch0_batch500 epoch0_batch1000 epoch1_batch250",
        "epoch0_step500 epoch0_step1000 epoch1_step500",
        "resnet_batch32_epoch9 resnet_batch32_epoch10 resnet_batch32_epoch11",
        "ddpm_1000steps_epoch1 ddpm_1000steps_epoch2 ddpm_1000steps_epoch3",
        "step_900 step_1.5k step_1M",
        "tok_500M tok_1B tok_2B",
        "step_9_000 step_9_500 step_10_000",
        "epoch_0.5 epoch_1.0 epoch_1.5",
        "8epoch 9epoch 10epoch",
        "Jan30_step100 Jan31_step200 Feb01_step300",
        "m_20240130 m_20240131 m_20240201",
        "m_2024-01-31_23-59 m_2024-02-01_00-10 m_2024-02-01_09-00",
        "ddpm_ema_100 ddpm_ema_200 ddpm_ema_300",
        "ckpt_1_90 ckpt_1_180 ckpt_2_270",
    ],
)
@pytest.mark.parametrize("bystander", [None, "last", "best_acc_91", "vgg16", "recovery-10-500"])
def test_names_give_the_order(names, bystander):
    paths = [save(f"run/{name}.pt", weights(value)) for value, name in enumerate(names.split())]
    if bystander:
        save(f"run/{bystander}.pt", weights(2 if bystander == "last" else 50))
    assert [input.path for input in planned("run", last=3).inputs] == paths
    assert len(planned("run").inputs) == 3


def test_steps_within_epochs_can_be_made_global():
    paths = [save(f"epoch{epoch}_step{step}.pt", weights(step)) for epoch, step in ((0, 50), (0, 100), (1, 50))]
    assert steps(paths, steps_per_epoch=100) == [50, 100, 150]


def test_the_clocks_rank():
    paths = [save(f"c_{7 * n}.pt", {"model": weights(n), "global_step": 50 * n, "epoch": n}) for n in (1, 2)]
    assert steps(paths) == [50, 100]
    assert steps(paths[::-1], steps="9,5") == [5, 9]
    paths = [save(f"c_{7 * n}.pt", {"model": weights(n), "epoch": n}) for n in (1, 2)]
    assert steps(paths) == [7, 14]
    paths = [save(f"checkpoint-{n}.pt", {"model": weights(n), "epoch": n}) for n in (0, 1)]
    assert steps(paths, steps_per_epoch=30) == [30, 60]
    assert planned([save("b.pt", weights(1)), save("a.pt", weights(2))]).clock == "position in the series"


def test_a_step_that_restarts_each_epoch_is_not_the_clock():
    paths = [save(f"{name}.pt", {"model": weights(n), "epoch": n, "step": 499}) for n, name in enumerate("cba", 1)]
    assert planned(sorted(paths), decay=0.5).clock_unit == "epochs" and level(sorted(paths), last=1) == 3


def test_a_series_from_zero_is_shifted():
    shifted = planned(series([1, 2, 3], steps=[0, 1, 2]), gamma=0)
    assert shifted.outputs[0].coefficients == pytest.approx([1 / 3] * 3) and "shifted" in shifted.clock


def test_repeats_count_once():
    paths = series([1, 2, 6])
    shutil.copy(paths[1], "run/best.pt")
    save("run/last.safetensors", weights(6))
    os.symlink("step_100.pt", "run/latest.pt")
    assert level("run") == level("run/*") == level([*map(str, Path("run").iterdir()), paths[0]]) == 3
    assert steps("run/*", decay=0.99) == [100, 200, 300]


def test_equal_weights_at_different_steps_are_not_repeats():
    assert level(series([1, 1, 4])) == 2


def test_two_runs_at_one_step_make_only_a_soup():
    paths = [save(f"run/{name}.pt", {"model": weights(n), "step": 5}) for n, name in ((1, "a"), (3, "b"))]
    assert level(paths) == 2 and level(paths[::-1], coefficients="0.75,0.25") == 2.5
    for message in (refusal(paths, decay=0.9), refusal("run")):
        assert "a.pt" in message and "b.pt" in message and "two runs" in message


@pytest.mark.parametrize("names", [("small", "large"), ("lr0.1", "lr0.01"), ("lr=1e-3", "lr=1e-4"), ("exp1", "exp2")])
def test_two_runs_with_different_steps_are_refused(names):
    series([1, 2], f"run/{names[0]}_step{{}}.pt", [100, 300])
    series([1, 2], f"run/{names[1]}_step{{}}.pt", [200, 400])
    assert "two runs" in refusal("run")


def test_a_final_file_without_a_step():
    paths = [*series([1, 2], steps=[900, 1000]), save("run/final.pt", weights(6))]
    save("run/pretrained.pt", weights(50))
    assert level("run") == 3 and level(sorted(paths), last=1) == 6
    assert "final.pt" in refusal(sorted(paths), "x.pt", decay=0.99)
    assert steps("run", decay=0.99, to_step=1000) == [900, 1000]


def test_no_order_is_guessed():
    save("run/alpha.pt", weights(1))
    save("run/beta.pt", weights(2))
    assert level("run") == 1.5 and "--steps" in refusal("run", last=1)
    assert "one by one" in refusal("run", steps="1,2")


def test_selection():
    series(range(1, 8))
    assert steps("run", from_step=200, to_step=550) == [200, 300, 400, 500]
    assert steps("run", every=300) == [100, 400, 700]
    assert steps("run", every=200, last=2) == [500, 700]
    assert "7 of 10" in refusal("run", last=10)
    assert "100 to 700" in refusal("run", from_step=900)


@pytest.mark.parametrize("where", ["inside", "name", "sidecar"])
def test_best_by_metric(where):
    for step, (loss, value) in enumerate([(0.5, 1), (0.2, 2), (0.3, 4)], 1):
        name = f"run/step_{step}" + f"-val_loss={loss}" * (where == "name")
        save(f"{name}.pt", {"model": weights(value), "metrics": {"val_loss": loss} if where == "inside" else {}})
        if where == "sidecar":
            Path(f"{name}.json").write_text(json.dumps({"val_loss": loss}), "utf-8-sig")
    assert level("run", best=2, metric="val_loss") == 3
    assert level("run", best=2, metric="val_loss", maximize=True) == 2.5
    assert "lowest val_loss" in planned("run", best=2, metric="val_loss").notes[0]
    assert "3 of 4" in refusal("run", best=4, metric="val_loss")


def test_a_metric_of_unknown_direction():
    for step in (1, 2):
        save(f"run/step_{step}.pt", {"model": weights(step), "reward": 1.0 / step})
    assert "--minimize or --maximize" in refusal("run", best=1, metric="reward")


@pytest.mark.parametrize("output", ["run/ema.pt", "run/ema_999.safetensors", "run/merged"])
def test_an_earlier_result_is_not_folded_in(output):
    series([1, 2, 6])
    for _ in range(2):
        assert averaged("run", output)["layer.bias"][0] == 3
    assert level(sorted(map(str, Path("run").iterdir())), output=output) == level("run/*") == 3
    for step in (100, 200):
        Path(f"run/step_{step}.pt").unlink()
    series([8], steps=[400])
    assert level(sorted(map(str, Path("run").iterdir()))) == 7


def test_what_is_not_an_input():
    series([1, 3], "run/checkpoints/model_{}.pt")
    save("run/checkpoints/ema_200.pt", weights(50))
    save("run/checkpoints/ema_100.pt", weights(30))
    save("run/checkpoints/optimizer_200.pt", {"state": {0: weights(9)}, "param_groups": []})
    save("run/checkpoints/rng_state.pth", weights(9))
    Path("run/checkpoints/._model_100.pt").write_bytes(b"\0\5\26\7")
    Path("run/notes.txt").write_text("hello")
    assert level("run") == 2 and level("run", source="ema") == 40
    assert level(sorted(map(str, Path("run/checkpoints").glob("[em]*.pt")))) == 2


def test_only_the_newest_may_be_half_written():
    paths = series([1, 3, 9])
    Path(paths[2]).write_bytes(Path(paths[2]).read_bytes()[:700])
    assert level("run") == 2 and "step_300.pt" in planned("run").warnings[0]
    assert "step_300.pt" in refusal(paths, "x.pt")
    series([1], steps=[400])
    assert "step_300.pt: cut short" in refusal("run", "x.pt")


def test_a_trainer_folder_is_unfinished_without_its_state():
    for step in (1, 2, 3):
        save(f"run/checkpoint-{step}/model.safetensors", weights(step))
        if step < 3:
            Path(f"run/checkpoint-{step}/trainer_state.json").write_text(json.dumps({"global_step": step}))
    Path("run/checkpoint-4").mkdir()
    save("run/tmp-checkpoint-5/model.safetensors", weights(5))
    save("run/checkpoint-2/model_fp16.safetensors", weights(50))
    assert level("run") == 1.5


def test_home_made_checkpoint_folders_and_mixed_formats():
    save("run/step_10/model.pt", weights(1))
    save("run/step_10/optimizer.pt", {"state": {}, "param_groups": []})
    save("run/step_15/model_15.pt", weights(3))
    save("run/step_15/ema_0.999.pt", weights(50))
    save("run/step_20.safetensors", weights(2))
    save("run/step_30.pt", {"state_dict": weights(6), "step": 30})
    assert level("run") == 3 and steps("run") == [10, 15, 20, 30]


def test_inspect_lists_a_series_and_what_would_stop_it():
    paths = series([1, 2, 3], steps=[100, 200, 400])
    shutil.copy(paths[-1], "run/last.pt")
    result = emacli.inspect("run")
    assert [(member.step, member.gap) for member in result.series.members] == [(100, None), (200, 100), (400, 200)]
    assert "repeats" in result.notes[0] and not result.series.problems
    save(paths[0], {"layer.bias": weights(1)["layer.bias"]})
    Path(paths[1]).write_bytes(b"")
    problems = emacli.inspect("run").series.problems
    assert len(problems) == 2 and "empty" in problems[0] and "layer.weight" in problems[1]


def test_the_exact_metric_name_wins():
    paths = [save(f"e{n}-train_loss=0.{n}-loss=0.{9 - n}.ckpt", weights(n)) for n in (1, 2)]
    assert level(paths, best=1, metric="loss") == 2


def test_only_selected_checkpoints_need_the_ema():
    for step in (1, 2, 3):
        save(f"run/{step}.pt", {"model": weights(0), "ema": weights(step) if step > 1 else None})
    assert level("run", source="ema", last=2) == 2.5
    assert "1.pt: it holds no EMA" in refusal("run", "x.pt", source="ema", last=3)


def test_ranks_are_not_steps():
    paths = [save(f"run/model_rank{rank}.pt", weights(rank)) for rank in (0, 1)]
    assert "per-rank" in refusal("run")
    save(paths[0], weights(1))
    assert level("run") == 1


def test_a_result_from_elsewhere_is_an_input():
    emacli.average(series([1, 3], "first/step_{}.pt"), "first.pt")
    assert level(["first.pt", *series([5, 8])]) == 5


def test_a_malformed_config_stops_only_a_job_that_needs_it():
    for step in (1, 2):
        save(f"run/checkpoint-{step}/model.safetensors", weights(step))
    for text in ('{\n  "a": 1,\n}', '{\n  "a": 1,\n  "b'):
        Path("run/checkpoint-2/config.json").write_text(text)
        assert level("run") == 1.5
        assert "config.json: not valid JSON" in refusal("run", "merged", dtype="bf16")


def test_dotted_snapshots_in_a_numbered_folder_are_a_series():
    for step in (100, 200):
        save(f"exp8/0.{step}.pt", {f"ema_model.{name}": t for name, t in weights(step).items()})
    assert [member.step for member in emacli.inspect("exp8").series.members] == [100, 200]
