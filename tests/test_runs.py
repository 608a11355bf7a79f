"""One run or several: families of names, resumed runs, soups and their configs."""

import json
from pathlib import Path

import pytest
from helpers import level, planned, refusal, save, series, weights
from trainer_runs import LORA_CONFIG, peft_lora, write

import emacli


def model(folder, value, **config):
    write(folder, {"model.safetensors": weights(value), "config.json": {"model_type": "llama", **config}})
    return folder


def output_dir(folder, steps, base=0, attempt=0, finished=True):
    """A Trainer's folder. Each save holds `base` plus its step, and `attempt` tells logs apart."""
    for step in steps:
        log = [{"step": at, "loss": 1 / at + attempt} for at in range(10, step + 1, 10)]
        model(f"{folder}/checkpoint-{step}", base + step)
        write(f"{folder}/checkpoint-{step}", {"trainer_state.json": {"global_step": step, "log_history": log}})
    return model(folder, base + steps[-1]) if finished else folder


def lightning(folder, steps):
    for step in steps:
        state = {"state_dict": weights(step), "global_step": step, "pytorch-lightning_version": "2.6"}
        save(f"{folder}/checkpoints/epoch={step // 50}-step={step}.ckpt", state)


def offered_levels(inputs):
    with pytest.raises(emacli.EmacliError) as refused:
        planned(inputs)
    assert all(len(answer.inputs) == 1 for answer in refused.value.answers)
    return {level(answer.inputs) for answer in refused.value.answers}


def config():
    return json.loads(Path("merged/config.json").read_text())


@pytest.mark.parametrize(
    "names", [("small", "large"), ("bestrq_s", "bestrq_l"), ("seed1", "seed2"), ("a [1]", "b [1]")]
)
def test_a_refusal_for_two_families_gives_globs_that_work(names):
    series([1, 3], f"run/{names[0]}_step{{}}.pt", [100, 300])
    series([5, 7], f"run/{names[1]}_step{{}}.pt", [200, 400])
    assert offered_levels("run") == {2, 6}


@pytest.mark.parametrize(
    "names", [("r18", "r50"), ("vit_7b", "vit_13b"), ("dropout0.1", "dropout0.3"), ("bs32", "bs64"), ("k=4", "k=8")]
)
def test_runs_that_differ_in_a_number(names):
    series([1, 3], f"run/{names[0]}_step{{}}.pt", [100, 300])
    series([5, 7], f"run/{names[1]}_step{{}}.pt", [200, 400])
    assert "two runs" in refusal("run/*")
    assert offered_levels("run") == {2, 6}


@pytest.mark.parametrize("marks", ["kl9 kl7 kl8 kl7", "bs32 bs32 bs64 bs64"])
def test_a_number_that_changes_within_one_run(marks):
    for n, mark in enumerate(marks.split(), 1):
        save(f"run/step{n}00_{mark}.pt", weights(n))
    assert level("run", last=2) == 3.5


def test_the_glob_for_a_folder_does_not_match_its_export():
    for step in (5, 10):
        model(f"run/global_step{step}", step)
        model(f"run/global_step{step}_hf", 100 + step)
    assert offered_levels("run") == {7.5, 107.5}


def test_epochs_beside_steps_are_two_series():
    series([1, 3], "run/epoch_{}.pt", [1, 2])
    series([5, 6, 7], "run/step_{}.pt")
    assert offered_levels("run") == {2, 6}


def test_a_conflict_matters_only_inside_the_selection():
    series([1, 2, 3, 4])
    save("run/step_200-v1.pt", {"model": weights(9), "step": 200})
    assert level("run", last=2) == 3.5
    assert "two runs" in refusal("run", "x.pt", last=4)


def test_a_damaged_save_matters_only_inside_the_selection():
    Path(series([1, 2, 3])[0]).write_bytes(b"PK")
    assert level("run", last=2) == 2.5
    assert "step_100.pt" in refusal("run", "x.pt")


@pytest.mark.parametrize("folders", [("version_0", "version_1"), ("2024-01-31_10-00-00", "2024-02-01_09-30-00")])
def test_a_run_resumed_into_a_new_folder(folders):
    lightning(f"logs/{folders[0]}", (50, 100))
    lightning(f"logs/{folders[1]}", (150, 200))
    assert level("logs") == level([f"logs/{name}" for name in folders[::-1]]) == 125
    assert level("logs", last=3) == 150 and "resumed" in planned("logs").notes[0]


@pytest.mark.parametrize(
    ("folders", "later"), [(("version_0", "version_1"), (75, 125)), (("seed1", "seed2"), (150, 200))]
)
def test_runs_that_do_not_continue_each_other(folders, later):
    lightning(f"logs/{folders[0]}", (50, 100))
    lightning(f"logs/{folders[1]}", later)
    assert "several runs" in refusal("logs")


def test_output_folders_are_a_soup_of_their_final_models():
    folders = [output_dir("code", (10, 20)), output_dir("math", (10, 30), base=100, attempt=1)]
    assert level(folders) == 75
    assert level(folders[::-1], coefficients="0.75,0.25") == 102.5


def test_a_soup_takes_the_model_at_the_top():
    model(output_dir("code", (10, 20)), 10)
    assert level(["code", output_dir("math", (10, 30), attempt=1, finished=False)]) == 20


def test_a_base_model_beside_an_output_folder():
    assert level([model("base", 0), output_dir("tuned", (10, 20))], coefficients="0.25,0.75") == 15


@pytest.mark.parametrize(("attempt", "expected"), [(0, 25), (1, 30)])
def test_the_logs_tell_a_resumed_run_from_a_soup(attempt, expected):
    assert level([output_dir("first", (10, 20)), output_dir("second", (30, 40), attempt=attempt)]) == expected


def test_an_unfinished_run_with_another_log_is_not_the_start_of_the_next():
    folders = [output_dir("code", (10, 20), finished=False), output_dir("math", (30, 40), attempt=1, finished=False)]
    assert level(folders) == 30


def test_last_does_not_splice_two_finished_runs():
    folders = [output_dir("code", (10, 20)), output_dir("math", (30, 40), base=100, attempt=1)]
    assert "runs" in refusal(folders, last=3)


def test_leftovers_of_an_earlier_attempt():
    output_dir("run", (10, 20, 30, 40), finished=False)
    assert level("run", last=2) == 35
    output_dir("run", (10, 20), attempt=1, finished=False)
    assert "logs differ at step 20" in refusal("run", "x.pt", last=2)
    assert level("run", last=2, no_check=True) == 35


def test_a_save_is_unfinished_until_its_last_file():
    output_dir("run", (10, 20), finished=False)
    model("run/checkpoint-30", 30)
    assert level("run") == 15


@pytest.mark.parametrize("order", [1, -1])
def test_configs_that_differ_are_not_settled_by_order(cli, order):
    inputs = [model("tuned", 2, rope={"theta": 50}), model("base", 1, rope={"theta": 10})][::order]
    assert level(inputs) == 1.5
    outcome = cli("average", *inputs, "-o", "merged")
    assert outcome.code and "rope.theta" in outcome.err and "--config-from" in outcome.err
    assert cli("average", *inputs, "--config-from", "./tuned/", "-o", "merged").code == 0
    assert config()["rope"] == {"theta": 50}


def test_a_setting_that_one_config_lacks_is_not_settled_by_order():
    inputs = [model("tuned", 2, rope_scaling={"factor": 4}), model("base", 1)]
    assert "rope_scaling" in refusal(inputs, "merged")


def test_configs_of_numbered_models_are_compared_too():
    inputs = [model("expert_1", 2, rope_theta=50), model("expert_2", 1, rope_theta=10)]
    assert "rope_theta" in refusal(inputs, "merged")


def test_configs_may_differ_in_bookkeeping(cli):
    inputs = [model(name, n, _name_or_path=name, use_cache=bool(n)) for n, name in enumerate("ab")]
    assert cli("average", *inputs, "-o", "merged").code == 0


def test_one_run_gives_its_newest_config(cli):
    for step in (10, 20):
        model(f"run/checkpoint-{step}", step, dropout=step)
    assert cli("average", "run", "-o", "merged").code == 0 and config()["dropout"] == 20
    assert cli("average", "run", "--config-from", "run/checkpoint-10", "-o", "merged", "--force").code == 0
    assert config()["dropout"] == 10


def test_config_from_needs_an_input_and_a_folder():
    inputs = [model("a", 1), model("b", 2)]
    assert "not an input" in refusal(inputs, "merged", config_from=model("c", 3))
    assert "model folder" in refusal(inputs, config_from="a")


@pytest.mark.parametrize(
    ("steps", "last", "warns"),
    [([100, 800, 900, 1000], 4, True), ([100, 800, 900, 1000], 3, False), ([600, 800, 900, 1000], 4, False)],
)
def test_last_warns_of_an_old_best(steps, last, warns):
    series([1, 2, 3, 4], steps=steps)
    assert any("step_100.pt" in own and "rotation" in own for own in planned("run", last=last).warnings) == warns
    assert len(planned("run", last=last).warnings) == warns


def test_the_checkpoints_folder_outranks_its_neighbours():
    series([1, 3], "run/checkpoints/step_{}.pt")
    series([50, 60], "run/cache/shard_{}.pt")
    save("run/export.pt", weights(70))
    assert level("run") == 2


def test_a_subfolder_of_best_saves_does_not_replace_the_series():
    series([1, 2, 3, 4])
    series([1, 2], "run/best/step_{}.pt")
    assert level("run") == 2.5


def test_a_lone_file_of_another_network():
    series([1, 3])
    save("run/vocoder.pt", {"model": {"other.weight": weights(9)["layer.weight"]}, "step": 250})
    assert level("run") == 2


def test_two_run_folders_whose_steps_interleave():
    series([1, 2], "a/step_{}.pt", [100, 300])
    series([3, 4], "b/step_{}.pt", [200, 400])
    assert "runs" in refusal(["a", "b"], decay=0.99)


@pytest.mark.parametrize(
    ("key", "words"), [("base_model_name_or_path", "a adapts a, but b adapts b"), ("task_type", "differ in task_type")]
)
def test_adapters_whose_configs_differ(key, words):
    for n, name in enumerate("ab"):
        settings = LORA_CONFIG | {key: name}
        write(name, {"adapter_model.safetensors": peft_lora(n), "adapter_config.json": settings})
    assert words in refusal(["a", "b"], "merged")


def test_a_soup_does_not_call_its_inputs_left_out():
    report = planned([output_dir("code", (10, 20)), output_dir("math", (10, 30), attempt=1)])
    assert not [own for own in report.left_out if own.is_weights]
    assert not [note for note in report.notes if "model.safetensors" in note]


def test_a_resumed_run_may_repeat_its_starting_save():
    lightning("logs/version_0", (50, 100))
    lightning("logs/version_1", (100, 150))
    assert level("logs") == 100


def test_one_save_in_each_version_may_be_separate_experiments():
    lightning("logs/version_0", (100,))
    lightning("logs/version_1", (200,))
    assert "several runs" in refusal("logs")


def test_a_lone_save_of_another_network_is_told_as_such():
    series([1, 3])
    save("run/vocoder.pt", {"other.weight": weights(9)["layer.weight"]})
    assert "another network" in planned("run").left_out[0].reason


def test_the_newest_folder_may_still_lack_a_part():
    for step in (10, 20):
        write(f"run/step_{step}", {"model.pt": weights(step), "head.pt": {"head.bias": weights(1)["layer.bias"]}})
    write("run/step_30", {"model.pt": weights(30)})
    report = emacli.average("run", "merged")
    assert len(report.inputs) == 2 and "lacks a part" in report.warnings[0]
