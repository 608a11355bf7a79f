"""EMAs that no name gives away, swaps, EMAs of several networks, and the answers that a refusal offers."""

import pytest
import torch
from helpers import assert_same_bits, averaged, extracted, full, load, save, weights

import emacli
from emacli.recognise.catalogue import catalogue
from emacli.recognise.description import describe
from emacli.recognise.folders import Folders
from emacli.settings.records import Reading
from emacli.storage.locate import locate


def net(seed, shift=0.0):
    generator = torch.Generator().manual_seed(seed)
    return {f"{layer}.weight": torch.randn(16, 16, generator=generator) + shift for layer in ("enc", "dec")}


def under(prefix, state):
    return {prefix + name: tensor.clone() for name, tensor in state.items()}


def mapper(value):
    return {"fc.weight": full(value, (3, 3))}


def described(state, lags=None):
    return describe(locate(save("a.pt", state)), Reading(), Folders(catalogue(None)), lags or {})


def roles(description):
    return {found.name: found.location for found in description.sets}


RAW, EMA = net(0), net(0, 0.01)


@pytest.mark.parametrize(
    ("state", "raw_at", "ema_at"),
    [
        ({"model": RAW, "kuvazo": EMA}, "model", "kuvazo"),
        ({"model": EMA, "kuvazo": RAW}, "kuvazo", "model"),
        ({"bifoga": EMA, "kuvazo": RAW}, "kuvazo", "bifoga"),
        ({"teacher": RAW, "student": EMA}, "teacher", "student"),
        ({"model": RAW, "kuvazo": list(EMA.values())}, "model", "kuvazo"),
    ],
)
def test_the_side_that_lags_is_the_ema(state, raw_at, ema_at):
    found = described(state, {(raw_at, ema_at): True})
    assert roles(found) == {"raw": raw_at, "ema": ema_at}
    for description in (found, described(state)):
        assert [{mirror.first, mirror.second} for mirror in description.mirrors] == [{raw_at, ema_at}]
    assert found.read_as != described(state).read_as


def test_two_parts_of_a_folder_mirror_each_other():
    save("step_5/model.safetensors", RAW)
    save("step_5/model_1.safetensors", EMA)
    found = describe(locate("step_5"), Reading(), Folders(catalogue(None)), {("model", "model_1"): True})
    assert roles(found) == {"raw": "model", "ema": "model_1"}


def test_a_lagging_module_stays_in_the_raw_state_dict():
    state = under("net.", RAW | mapper(1)) | under("kuvazo.", EMA)
    found = described({"model": state}, {("model.net.*", "model.kuvazo.*"): True})
    assert found.named("raw").tensors.keys() == found.named("ema").tensors.keys() == state.keys()
    assert found.named("ema").stored == {f"net.{name}": f"kuvazo.{name}" for name in EMA}


def test_a_teacher_is_the_ema_unless_the_values_object():
    assert_same_bits(extracted(save("a.pt", {"teacher": EMA, "student": RAW})), EMA)
    assert "ema" not in roles(described({"teacher": EMA, "student": RAW}, {("student", "teacher"): False}))
    assert "ema" not in roles(described({"teacher": net(1), "student": RAW}))


def test_a_teacher_in_several_modules():
    state = under("student_backbone.", RAW) | under("teacher_backbone.", EMA)
    state |= {"student_head.weight": full(1), "teacher_head.weight": full(2)}
    expected = state | under("student_backbone.", EMA) | {"student_head.weight": full(2)}
    assert_same_bits(extracted(save("a.pt", state)), expected)
    assert_same_bits(averaged("a.pt"), state)
    assert_same_bits(averaged("a.pt", source="teacher_backbone"), EMA)


@pytest.mark.parametrize(
    "state",
    [
        {"model": RAW, "ema": EMA},
        {"actor": mapper(1), "critic": RAW, "critic_target": EMA},
        under("actor.", mapper(1)) | under("critic.", RAW) | under("critic_target.", EMA),
        under("block1.", RAW) | under("block2.", EMA),
        {f"attention.{name}.weight": full(1, (4, 4)) for name in ("query", "key", "value")},
        RAW | {"twin": dict(RAW)},
    ],
)
def test_what_is_no_mirror(state):
    assert not described(state).mirrors


def test_a_lag_makes_no_critic_the_main_network():
    found = described({"pi": mapper(1), "q": RAW, "q_slow": EMA}, {("q", "q_slow"): True})
    assert not found.named("raw") and not found.named("ema")


@pytest.mark.parametrize(
    "state",
    [
        {"model": under("", EMA), "ema": {"shadow": EMA, "backup": RAW}},
        {"model": EMA, "ema": {"shadow": dict(EMA), "backup": RAW}},
        {"model": under("", EMA), "ema": {"kuvazo": RAW, "shadow": EMA}},
        {"model": under("", EMA), "ema": {"shadow_params": [*EMA.values()], "collected_params": [*RAW.values()]}},
        {"model": under("", EMA), "ema": EMA, "kuvazo": RAW},
    ],
)
def test_a_save_made_while_the_model_held_the_ema(state):
    path = save("a.pt", state)
    assert_same_bits(averaged(path), RAW)
    assert_same_bits(extracted(path), EMA)
    doubled = averaged(path, "bundle.pt", bundle=True, coefficients=[2])["model"]
    assert_same_bits(doubled, {name: 2 * tensor for name, tensor in RAW.items()})


@pytest.mark.parametrize("third", ["best_model", "old_model", "critic", "ema_slow"])
def test_an_ema_that_still_copies_its_model_is_no_swap(third):
    assert_same_bits(averaged(save("a.pt", {"model": RAW, "ema": under("", RAW), third: EMA})), RAW)


def test_an_ema_class_may_refer_to_the_live_model():
    path = save("a.pt", {"model": RAW, "ema": {"model": dict(RAW), "module": EMA}})
    assert_same_bits(averaged(path), RAW)
    assert_same_bits(extracted(path), EMA)


@pytest.mark.parametrize(
    "files",
    [
        {"a.pt": {"ema": {"mapper": mapper(3), "generator": weights(2)}}},
        {"a.pt": {"mapper_ema": mapper(3), "generator_ema": weights(2)}},
        {"a.pt": {"model": weights(1), "ema": {"mapper": mapper(3), "generator": weights(2)}}},
        {"a_ema.pt": {"mapper": mapper(3), "generator": weights(2)}, "a.pt": {"generator": weights(1)}},
    ],
)
def test_every_network_of_an_ema_is_written_or_named(files):
    path, *_ = [save(name, state) for name, state in files.items()]
    report = emacli.extract_ema(path, "out.pt")
    assert_same_bits(load("out.pt"), weights(2))
    assert any(left.is_weights and "mapper" in left.subject for left in report.left_out)


def test_an_ema_file_without_a_main_network_is_written_whole():
    save("a.pt", {"encoder": weights(1), "decoder": mapper(1)})
    path = save("a_ema.pt", {"encoder": weights(2), "decoder": mapper(3)})
    assert_same_bits(extracted(path), under("encoder.", weights(2)) | under("decoder.", mapper(3)))


def test_networks_of_one_layout_each_get_their_own_ema():
    path = save("a.pt", {"a": weights(1), "b": weights(3), "ema": {"b": weights(4), "a": weights(2)}})
    shadows = {found.location: found.shadows for found in described(load(path)).sets if found.is_average}
    assert shadows == {"ema.a": "a", "ema.b": "b"}


@pytest.mark.parametrize(
    ("command", "state", "options", "offered"),
    [
        (emacli.average, {"encoder": RAW, "decoder": mapper(1)}, {}, ["encoder", "decoder"]),
        (emacli.average, {"model": RAW, "ema": EMA}, {"source": "emma"}, ["raw", "ema"]),
        (emacli.average, {"model": RAW}, {"module": "ecn"}, ["enc", "dec", None]),
        (emacli.extract_ema, {"model": RAW, "kuvazo": EMA, "head": mapper(1)}, {}, ["kuvazo"]),
        (emacli.extract_ema, under("net.", RAW) | under("kuvazo.", EMA), {}, ["net.*", "kuvazo.*"]),
        (emacli.extract_ema, {"G": RAW, "G_ema": EMA, "F": mapper(1), "F_ema": mapper(2)}, {}, ["G_ema", "F_ema"]),
        (emacli.extract_ema, {"model": RAW, "ema": mapper(1)}, {}, [".ema"]),
        (emacli.extract_ema, {"model": RAW, "head": mapper(1)}, {}, []),
    ],
)
def test_every_answer_to_a_refusal_runs(command, state, options, offered):
    with pytest.raises(emacli.EmacliError) as refused:
        command(save("a.pt", state), "out.pt", **options)
    assert [value for change in refused.value.changes for value in change.options.values()] == offered
    for change in refused.value.changes:
        command("a.pt", "out.pt", force=True, **options | change.options)
