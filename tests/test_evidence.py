"""What the values and the files' times decide, where the names say nothing or mislead."""

import os
import shutil

import numpy as np
import pytest
import torch
from helpers import averaged, planned, refusal, run_answers, save

import emacli
from emacli.recognise import witnesses

HOUR = 3600


def training(saves=8, pull=0.0, decay=0.97, seed=0, rate=0.02, start_seed=0):
    """Raw weights and their EMA every 40 steps. With a `pull` towards the start, the weights only jitter."""
    start = torch.randn(48, 16, generator=torch.Generator().manual_seed(start_seed))
    noise, raw, ema, raws, emas = torch.Generator().manual_seed(100 + seed), start, start, [], []
    for step in range(1, 40 * saves + 1):
        raw = raw.lerp(start, pull) + rate * torch.randn(48, 16, generator=noise)
        ema = raw.lerp(ema, decay)
        if step % 40 == 0:
            raws.append(raw)
            emas.append(ema)
    return raws, emas


def network(tensor, prefix=""):
    return {f"{prefix}{layer}.weight": part.clone() for layer, part in zip("abc", tensor.split(16), strict=True)}


def write(names, tensors, gap=HOUR, **entries):
    """Written `gap` seconds apart. Each of `entries` has a value for each save."""
    for index, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
        path = save(f"run/{name}.pt", {"model": network(tensor), **{key: v[index] for key, v in entries.items()}})
        os.utime(path, (1.7e9 + gap * index,) * 2)
    return [f"run/{name}.pt" for name in names]


def as_copied():
    for index, name in enumerate(sorted(os.listdir("run"))):
        os.utime(f"run/{name}", (1.8e9 + index / 100,) * 2)


def used(inputs="run", **options):
    return [row.path for row in planned(inputs, **options).inputs]


def offered(inputs="run", **options):
    with pytest.raises(emacli.EmacliError) as refused:
        emacli.average(inputs, "asked.pt", **options)
    run_answers(refused.value)
    return [used(answer.inputs, **answer.options) for answer in refused.value.answers]


def is_mean(state, tensors):
    return torch.allclose(state["a.weight"], torch.stack(tensors).mean(0)[:16], atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_the_detour_is_as_it_is_defined(seed):
    random = np.random.default_rng(seed)
    rows, order = random.normal(size=(7, 5)), random.permutation(7).tolist()
    points = rows[order]
    expected = max(
        np.linalg.norm(points[gap] - points[gap + 1])
        / min(np.linalg.norm(a - b) for a in points[: gap + 1] for b in points[gap + 1 :])
        for gap in range(6)
    )
    assert witnesses.detour(witnesses.distances(rows), order) == pytest.approx(expected)


@pytest.mark.parametrize("pull", [0, 0.02, 0.1, 0.5])
@pytest.mark.parametrize("decay", [0.9, 0.97, 0.995])
def test_an_average_is_told_from_another_run(pull, decay):
    def rows(tensors):
        return torch.stack(tensors).flatten(1).double().numpy()

    raw, ema = map(rows, training(pull=pull, decay=decay))
    assert witnesses.is_average_of(raw, ema) and not witnesses.is_average_of(ema, raw)
    for other in (training(pull=pull, seed=1)[0], training(pull=pull, seed=1, start_seed=1)[0]):
        assert not witnesses.is_average_of(raw, rows(other))


def test_a_run_with_a_lower_learning_rate_is_no_average():
    write([f"fast_{n}00" for n in range(1, 9)], training()[0])
    write([f"slow_{n}00" for n in range(1, 9)], training(seed=1, rate=0.005)[0])
    assert [paths[-1] for paths in offered(last=2)] == ["run/fast_800.pt", "run/slow_800.pt"]


MISLEADING = {
    "a ring": "slot_5 slot_6 slot_7 slot_0 slot_1 slot_2 slot_3 slot_4",
    "scores": "net_71 net_78 net_74 net_85 net_81 net_90 net_88 net_86",
    "days": "m_1228 m_1229 m_1230 m_1231 m_0101 m_0102 m_0103 m_0104",
    "words": "tiger apple zebra mango lemon otter birch heron",
}


@pytest.mark.parametrize("names", MISLEADING.values(), ids=MISLEADING)
def test_times_give_the_order_if_the_values_agree(names):
    paths = write(names.split(), training()[0])
    assert used(last=3) == used(sorted(paths), last=3) == paths[-3:]


@pytest.mark.parametrize("names", MISLEADING.values(), ids=MISLEADING)
def test_without_true_times_the_order_is_a_question(names):
    paths = write(names.split(), training()[0])
    as_copied()
    assert paths[-3:] in offered(last=3)
    assert len(used()) == 8  # a mean needs no order


@pytest.mark.parametrize("names", MISLEADING.values(), ids=MISLEADING)
def test_the_values_side_with_a_counter(names):
    paths = write(names.split(), training()[0], step=range(40, 360, 40))
    as_copied()
    assert used(last=3) == paths[-3:]


def test_the_values_side_with_the_names_against_a_counter_that_restarted():
    paths = write([f"step_{n}00" for n in range(1, 9)], training()[0], step=[40, 80, 120, 160, 200, 10, 20, 30])
    assert used(last=3) == paths[-3:]


def test_a_copy_in_the_order_of_falling_scores_does_not_reverse_the_run():
    paths = write([f"m_0.{90 - 7 * n}" for n in range(8)], training()[0])
    as_copied()
    assert paths[-2:] in offered(last=2)


def test_falling_whole_scores_are_a_question():
    paths = write([f"m_{900 - 7 * n * n}" for n in range(8)], training()[0])
    assert paths[-2:] in offered(last=2)


@pytest.mark.parametrize("pull", [0, 0.02, 0.5])
@pytest.mark.parametrize("seed", range(4))
def test_scrambled_times_do_not_trouble_plain_names(pull, seed):
    paths = write([f"m_{n}00" for n in range(1, 9)], training(pull=pull, seed=seed)[0])
    for path, time in zip(paths, torch.rand(8, generator=torch.Generator().manual_seed(seed)).tolist(), strict=True):
        os.utime(path, (1.7e9 + 5 * HOUR * time,) * 2)
    assert used(last=3) == paths[-3:]


@pytest.mark.parametrize("name", ["zaku_{}", "m_{}_zaku", "zaku/m_{}"])
@pytest.mark.parametrize("pull", [0, 0.2])
def test_ema_files_under_any_name(name, pull):
    raws, emas = training(pull=pull)
    write([f"m_{n}00" for n in range(1, 9)], raws)
    write([name.format(f"{n}00") for n in range(1, 9)], emas)
    assert is_mean(averaged("run", last=3), raws[-3:])
    assert is_mean(averaged("run", last=3, source="ema"), emas[-3:])


@pytest.mark.parametrize("folders", [("", "live/"), ("first/", "second/"), ("second/", "first/")])
def test_the_folder_that_lags_holds_the_ema(folders):
    raws, emas = training()
    for folder, tensors in zip(folders, (emas, raws), strict=True):
        write([f"{folder}m_{n}00" for n in range(1, 9)], tensors)
    assert is_mean(averaged("run", last=3), raws[-3:])
    assert is_mean(averaged("run", last=3, source="ema"), emas[-3:])


def test_two_folders_of_which_neither_lags_are_two_runs():
    for seed, folder in enumerate(("first", "second")):
        write([f"{folder}/m_{n}00" for n in range(1, 9)], training(seed=seed)[0])
    assert "several runs" in refusal("run", last=3)


def test_an_ema_entry_under_any_name_also_in_a_loaded_run():
    raws, emas = training()
    write([f"m_{n}00" for n in range(1, 9)], raws, zaku=list(map(network, emas)))
    run = emacli.load("run")
    assert is_mean(averaged("run", last=3, source="ema"), emas[-3:])
    shutil.rmtree("run")
    emacli.average(run, state := {}, last=3, source="ema")
    assert is_mean(state, emas[-3:])


@pytest.mark.parametrize("name", ["zaku", "final", "zaku_99999"])
@pytest.mark.parametrize(
    ("stray", "reason"),
    [
        (lambda raws, emas: torch.stack(raws[-3:]).mean(0), "already an average"),
        (lambda raws, emas: raws[2] + 0.001 * torch.randn(48, 16), "older"),
        (lambda raws, emas: emas[-1], "a copy"),
    ],
)
def test_a_leftover_is_judged_by_its_values(name, stray, reason):
    raws, emas = training()
    paths = write([f"m_{n}00" for n in range(1, 9)], raws, ema=list(map(network, emas)))
    save(f"run/{name}.pt", network(stray(raws, emas)))
    assert used() == used(sorted([*paths, f"run/{name}.pt"])) == paths
    assert any(reason in left.reason for left in planned("run").left_out if left.subject == f"run/{name}.pt")


@pytest.mark.parametrize("name", ["zaku", "best", "interrupted_7"])
def test_a_leftover_that_continues_the_path_is_the_newest(name):
    paths = write([*(f"m_{n}00" for n in range(1, 8)), name], training()[0])
    as_copied()
    assert used(last=2) == paths[-2:]


@pytest.mark.parametrize("options", [{}, {"last": 3}])
def test_an_export_that_may_be_newer_is_a_question(options):
    raws = training()[0]
    paths = write([f"m_{n}00" for n in range(1, 8)], raws[:-1])
    paths.append(save("run/zaku.pt", network(raws[-1])))
    assert [chosen[-1] for chosen in offered(**options)] == paths[-2:]


def test_a_bundle_averages_a_network_and_its_target():
    raws, emas = training()
    write([f"m_{n}00" for n in range(1, 9)], raws, zaku=list(map(network, emas)))
    emacli.average("run", "bundle.pt", last=3, bundle=True)
    bundle = torch.load("bundle.pt")
    assert is_mean(bundle["model"], raws[-3:]) and is_mean(bundle["zaku"], emas[-3:])


def test_an_optimizer_that_is_not_torchs_knows_the_step():
    states = [{"state": [{"step": 35 * n, "average": torch.zeros(4)}], "hypers": []} for n in range(1, 9)]
    write([f"m_{n}" for n in range(8)], training()[0], opt=states)
    assert [row.step for row in planned("run", decay=0.99).inputs] == list(range(35, 315, 35))


def test_a_name_does_not_drop_a_save_that_continues_the_run():
    paths = write([*(f"m_{n}00" for n in range(1, 8)), "merged"], training()[0], step=range(100, 900, 100))
    assert used(last=2) == paths[-2:]


@pytest.mark.parametrize("name", ["model_fp16", "m_800_fp16", "final_bf16"])
def test_an_export_in_another_dtype_is_no_further_save(name):
    raws = training()[0]
    paths = write([f"m_{n}00" for n in range(1, 9)], raws)
    save(f"run/{name}.pt", network(raws[-1].bfloat16() if "bf16" in name else raws[-1].half()))
    assert used(decay=0.99) == used() == paths


@pytest.mark.parametrize("odd", ["best_{}00", "other_{}00"])
def test_a_save_with_another_name_joins_where_its_number_and_values_agree(odd):
    paths = write([(odd if n == 7 else "m_{}00").format(n) for n in range(1, 9)], training()[0])
    assert used(decay=0.99) == paths


def test_a_run_that_was_renamed_on_restarting():
    paths = write([f"{'warm' if n < 4 else 'main'}_ep{n}" for n in range(1, 9)], training()[0])
    assert used(last=6) == paths[2:]


def test_an_earlier_stage_is_no_ema():
    rows = torch.stack(training()[0]).flatten(1).double().numpy()
    drift = np.arange(8)[:, None] * np.random.default_rng(0).normal(size=768) * 0.2
    assert not witnesses.is_average_of((rows + drift)[4:], (rows + drift)[:4])


def test_two_networks_that_differ_in_a_number():
    for agent in (0, 1):
        write([f"agent{agent}_ep{n}" for n in range(1, 9)], training(seed=agent, start_seed=agent)[0])
    assert [paths[-1] for paths in offered(last=2)] == ["run/agent0_ep8.pt", "run/agent1_ep8.pt"]


def test_a_final_model_of_another_run_is_a_question():
    paths = write([f"m_{n}00" for n in range(1, 9)], training()[0])
    save("run/teacher_final.pt", network(training(start_seed=1)[0][-1]))
    assert offered(last=2)[0] == paths[-2:]


def test_saves_that_a_shorter_attempt_did_not_overwrite():
    names = [f"epoch_{n}" for n in range(1, 9)]
    paths = write(names, training()[0])
    for path, tensor in zip(paths[:5], training(seed=1)[0], strict=False):
        save(path, {"model": network(tensor)})
        os.utime(path, (1.8e9 + HOUR * paths.index(path),) * 2)
    assert offered(last=2)[0] == paths[3:5]


def test_numbers_that_count_back_from_a_bare_name():
    paths = write([*(f"m.{n}" for n in range(7, 0, -1)), "m"], training()[0])
    as_copied()
    assert paths[-2:] in offered(last=2) and len(used()) == 8


def test_watch_does_not_begin_with_two_runs():
    for seed, name in enumerate(("fast", "slow")):
        write([f"{name}_step{n}00" for n in range(1, 9)], training(seed=seed)[0])
    assert "two runs" in refusal("run", command=emacli.watch, once=True)


def test_a_model_in_a_soup_may_be_named_after_its_optimizer():
    paths = write(["adam", "optimizer_lion", "sgd"], training()[0][:3])
    save("run/optimizer.pt", {"state": {0: {"exp_avg": torch.zeros(3)}}, "param_groups": []})
    assert used() == paths
