"""Saves with several networks, and the flags that choose tensors."""

from pathlib import Path

import pytest
import torch
from helpers import averaged, full, load, refusal, save, series, weights
from trainer_runs import LORA_CONFIG, adam, peft_lora, write

import emacli


def value(state):
    (found,) = {own for tensor in state.values() for own in tensor.flatten().tolist()}
    return found


def checkpoints(files):
    """Three saves, whose mean is `files(2)`."""
    for n in (1, 2, 3):
        write(f"run/checkpoint-{n}00", files(n))


def with_a_model(extras):
    checkpoints(lambda n: {"model.safetensors": weights(n), "config.json": {"model_type": "bert"}, **extras(n)})


def head(n):
    return {"head.weight": full(10 * n, (1, 2))}


@pytest.mark.parametrize("name", ["2_Dense/model.safetensors", "value_head.safetensors", "non_lora_trainables.bin"])
@pytest.mark.parametrize("bundle", [False, True])
def test_a_folder_averages_every_weight_file(name, bundle):
    with_a_model(lambda n: {name: head(n), "optimizer.pt": adam(n)})
    emacli.average("run", "merged", bundle=bundle)
    assert value(load("merged/model.safetensors")) == 2 and value(load(f"merged/{name}")) == 20
    assert Path("merged/optimizer.pt").exists() == bundle


def test_the_summary_names_what_a_file_cannot_hold(cli):
    with_a_model(lambda n: {"value_head.bin": head(n), "optimizer.pt": adam(n)})
    (line,) = (own for own in cli("average", "run", "-o", "out.pt").out.splitlines() if "left out" in own)
    assert "value_head.bin" in line and "optimizer" not in line
    assert "left out" not in cli("average", "run", "-o", "merged").out


def test_a_network_that_some_saves_lack_is_named():
    with_a_model(lambda n: {"value_head.bin": head(n)} if n > 1 else {})
    assert "value_head" in " ".join(emacli.average("run", "merged").warnings)
    assert value(load("merged/model.safetensors")) == 2


def test_a_merged_model_beside_its_adapter():
    with_a_model(lambda n: {"adapter_model.safetensors": peft_lora(10 * n), "adapter_config.json": LORA_CONFIG})
    assert value(averaged("run")) == 2
    emacli.average("run", "merged")
    assert value(load("merged/model.safetensors")) == 2 and value(load("merged/adapter_model.safetensors")) == 20


def test_statistics_beside_a_policy_are_not_the_model():
    name = "policy_preprocessor_step_3_normalizer_processor.safetensors"
    with_a_model(lambda n: {name: {"action.mean": full(7)}})
    assert value(averaged("run")) == 2
    emacli.average("run", "merged")
    assert value(load(f"merged/{name}")) == 7


def test_a_folder_takes_only_what_the_loader_needs():
    files = {"train_config.json": {"token": "x"}, "notes.txt": "x", "unused.py": "", "layers.py": "", "vocab.txt": ""}
    files |= {"config.json": {"auto_map": {"AutoModel": "net.Net"}}, "net.py": "from .layers import Block\n"}
    with_a_model(lambda n: files)
    emacli.average("run", "merged")
    written = {path.name for path in Path("merged").iterdir()}
    assert written & files.keys() == {"config.json", "net.py", "layers.py", "vocab.txt"}


def test_a_bundle_rewrites_the_same_weights_in_another_format():
    with_a_model(lambda n: {"pytorch_model.bin": weights(n)})
    emacli.average("run", "merged", bundle=True)
    assert value(load("merged/pytorch_model.bin")) == value(load("merged/model.safetensors")) == 2


@pytest.mark.parametrize(("main", "other"), [("actor", "critic"), ("G", "D"), ("model", "projector")])
def test_the_main_network_and_its_helper(main, other):
    for n in (1, 2, 3):
        save(f"run/step_{n}00.pt", {other: head(n), main: weights(n), "optimizer": adam(n)})
    report = emacli.average("run", "out.pt")
    assert value(load("out.pt")) == 2 and any(own.is_weights and other in own.subject for own in report.left_out)
    bundle = averaged("run", "bundle.pt", bundle=True)
    assert (value(bundle[main]), value(bundle[other])) == (2, 20)
    assert bundle["optimizer"]["state"][0]["step"] == 300


def test_equal_networks_need_a_source_only_for_a_file():
    for n in (1, 2, 3):
        save(f"run/step_{n}00.pt", {"encoder": weights(n), "decoder": head(n)})
    assert "several sets" in refusal("run")
    assert list(map(value, averaged("run", "bundle.pt", bundle=True).values())) == [2, 20]
    emacli.average("run", "merged")
    assert [value(load(f"merged/{name}")) for name in ("encoder", "decoder")] == [2, 20]


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("prompt", (4,)),
        ("log_alpha", (1,)),
        ("logit_scale", ()),
    ],
)
def test_a_bundle_averages_a_trained_tensor_beside_the_model(name, shape):
    for n in (1, 2, 3):
        save(f"run/step_{n}00.pt", {"model": weights(n), name: torch.nn.Parameter(full(n, shape)), "loss": full(n, ())})
    bundle = averaged("run", "bundle.pt", bundle=True)
    assert (bundle[name].mean(), bundle["loss"]) == (2, 3)


@pytest.mark.parametrize("part", ["sampler", "random_features", "config_encoder"])
def test_a_part_of_the_model_may_be_named_like_training_state(part):
    path = save("a.pt", {"model": {"enc": weights(1), part: weights(1)}})
    assert f"{part}.layer.bias" in averaged(path)


def test_an_optimizer_under_flat_keys_is_not_weights():
    flat = {f"optimizer.state.{kind}.layer.weight": full(9, (2, 3)) for kind in ("exp_avg", "fp32_param")}
    assert averaged(save("a.pt", weights(1) | flat)).keys() == weights(1).keys()


def test_an_earlier_copy_is_not_a_second_network():
    assert value(averaged(save("a.pt", {"best_student": weights(9), "student": weights(1)}))) == 1


@pytest.mark.parametrize("is_near", [False, True])
def test_an_unfamiliar_ema_must_lie_near_the_weights(cli, is_near):
    raw = torch.randn(16, 16)
    save("a.pt", {"model": {"a.weight": raw}, "fisher_ema": {"a.weight": raw * 0.99 if is_near else raw**2 / 1e4}})
    assert (cli("extract-ema", "a.pt", "-o", "out.pt").code == 0) == is_near


def test_exclude():
    for n in (1, 3):
        save(f"run/step_{n}00.pt", weights(n) | {"probe.weight": full(n, (n,))})
    assert "probe.weight" in refusal("run")
    assert averaged("run", exclude="probe.*").keys() == weights(0).keys()
    assert list(averaged("run", exclude=["probe.*", "*.bias"])) == ["layer.weight"]
    assert "leaves none" in refusal("run", "x.pt", exclude="*")


def test_a_glob_that_matches_nothing_is_told(cli):
    series([1, 3])
    for flag in ("--exclude", "--average"):
        assert "prob.*" in cli("average", "run", flag, "prob.*", "-o", "out.pt", "--force").err


def test_exclude_leaves_a_bundles_tensor_as_it_is():
    series([1, 3])
    bundle = averaged("run", "bundle.pt", bundle=True, exclude="*.bias")
    assert (bundle["layer.weight"].mean(), bundle["layer.bias"].mean()) == (2, 3)


def test_average_overrides_a_rule_that_would_copy():
    for n in (1, 3):
        save(f"run/step_{n}00.pt", weights(n) | {"bn.running_mean": full(n), "bn.running_var": full(n)})
    found = averaged("run", buffers="copy", average="*_mean")
    assert (found["bn.running_mean"][0], found["bn.running_var"][0]) == (2, 3)


def test_a_folder_per_step_with_a_file_per_network():
    checkpoints(lambda n: {"encoder.pt": weights(n), "decoder.pt": head(n)})
    emacli.average("run", "merged")
    assert (value(load("merged/encoder.pt")), value(load("merged/decoder.pt"))) == (2, 20)


def test_a_second_family_of_files_is_named_in_the_summary():
    for n in (1, 2, 3):
        write("run", {f"G_{n}00.pth": weights(n), f"D_{n}00.pth": head(n)})
    report = emacli.average("run", "out.pt")
    assert value(load("out.pt")) == 2 and any(own.is_weights and "D_300" in own.subject for own in report.left_out)


def test_a_folder_warns_of_a_network_that_it_lacks():
    for n in (1, 2, 3):
        write("run", {f"actor_{n}00.pt": weights(n), f"critic_{n}00.pt": head(n)})
    assert "critic_100.pt" in emacli.average("run", "merged").warnings[0]
    assert not emacli.average("run", "out.pt").warnings
    assert value(averaged("run/critic_*", "critic.pt")) == 20


@pytest.mark.parametrize("name", ["random_projection.pt", "sampler_head.pt"])
def test_a_network_in_a_file_named_like_training_state_is_not_dropped_silently(name):
    with_a_model(lambda n: {name: head(n)})
    report = emacli.average("run", "out.pt")
    assert any(own.is_weights and name in own.subject for own in report.left_out)
