"""LoRAs, judged by their updates as float64 products."""

import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_same_bits, averaged, load, python, raw_bytes, refusal, save, weighted
from safetensors import safe_open
from safetensors.torch import save_file
from test_cluster import srun

import emacli
from emacli.tensors import dtypes, floats

PREFIX = "base_model.model."
A, B = f"{PREFIX}q.lora_A.weight", f"{PREFIX}q.lora_B.weight"


def factors(ranks, down=".lora_A.weight", up=".lora_B.weight", prefix=PREFIX, size=(48, 64)):
    state = {}
    for path, rank in ranks.items():
        state |= {prefix + path + down: torch.randn(rank, size[1]), prefix + path + up: torch.randn(size[0], rank)}
    return state


def peft(folder, state=None, **config):
    save(f"{folder}/adapter_model.safetensors", state or factors({"q": config.get("r", 4)}))
    usual = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q"]}
    Path(folder, "adapter_config.json").write_text(json.dumps(usual | config))
    return folder


def config_of(folder):
    return json.loads(Path(folder, "adapter_config.json").read_text())


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def updates(place):
    """What a loader adds to each weight, by PEFT's rules for a folder and kohya's for a file."""
    state, found = load(place), {}
    config = config_of(place) if Path(place).is_dir() else None
    for name, down in state.items():
        if not (match := re.fullmatch(r"(.*)\.lora_(A|down|embedding_A)(\.weight)?", name)):
            continue
        up = state[f"{match[1]}.lora_{match[2].replace('A', 'B').replace('down', 'up')}{match[3] or ''}"]
        path, rank = match[1].removeprefix(PREFIX), len(down)
        scale = float(state.get(f"{path}.alpha", rank)) / rank
        if config:
            stated, alpha = (
                next((v for k, v in config.get(pattern, {}).items() if re.match(rf"(.*\.)?({k})$", path)), config[key])
                for pattern, key in (("rank_pattern", "r"), ("alpha_pattern", "lora_alpha"))
            )
            assert stated == rank and any(f".{path}".endswith(f".{own}") for own in config["target_modules"])
            scale = alpha / (rank**0.5 if config.get("use_rslora") else rank)
        found[path] = scale * up.double().flatten(1) @ down.double().flatten(1)
    return found


def summed(inputs, coefficients=None):
    total = {}
    for place, share in zip(inputs, coefficients or [1 / len(inputs)] * len(inputs), strict=True):
        for path, update in updates(place).items():
            total[path] = total.get(path, 0) + share * update
    return total


def assert_updates(place, wanted, within=1e-6):
    found = updates(place)
    assert found.keys() == wanted.keys()
    for path, update in wanted.items():
        assert (found[path] - update).norm() <= within * update.norm(), path


def best_at(rank, update):
    left, values, right = torch.linalg.svd(update, full_matrices=False)
    return left[:, :rank] * values[:rank] @ right[:rank]


def drifting(names, pace=0.1, **config):
    state = factors({"q": 4})
    for name in names:
        state = {key: value + pace * torch.randn_like(value) for key, value in state.items()}
        peft(name, state, **config)
    return list(names)


def kohya(name, rank, alpha, dtype=torch.float32, state=None, **metadata):
    state = state or factors({"lora_unet_q": rank}, ".lora_down.weight", ".lora_up.weight", "") | {
        "lora_unet_conv.lora_down.weight": torch.randn(2, 6, 3, 3),
        "lora_unet_conv.lora_up.weight": torch.randn(10, 2, 1, 1),
    }
    state = state | {f"{key.partition('.')[0]}.alpha": torch.tensor(float(alpha)) for key in state}
    stated = {"ss_network_dim": str(rank), "ss_network_alpha": str(alpha), "ss_network_args": '{"conv_dim": "2"}'}
    save_file({key: value.to(dtype) for key, value in state.items()}, f"{name}.safetensors", stated | metadata)
    return f"{name}.safetensors"


@pytest.mark.parametrize("names", ["abcd", ["seed1", "seed2"], ["x/checkpoint-100", "y/checkpoint-200"]])
def test_a_soup_of_seeds_is_exact(names, small_chunks):
    small_chunks()
    inputs = [peft(name) for name in names]
    report = emacli.average(inputs, "soup", report="report.html")
    assert_updates("soup", summed(inputs))
    assert config_of("soup")["r"] == 4 * len(inputs) and not report.warnings
    assert {tensor.action for tensor in report.outputs[0].tensors} == {"average"}


def test_ranks_alphas_patterns_and_targets_may_all_differ():
    embedding = factors({"words": 4}, ".lora_embedding_A", ".lora_embedding_B")
    patterns = {"rank_pattern": {"^q": 2}, "alpha_pattern": {r"block\.q": 3}}
    inputs = [
        peft("a", factors({"q": 2, "block.q": 4}), **patterns),
        peft("b", factors({"q": 4, "v": 4}) | embedding, use_rslora=True, target_modules=["q", "v", "words"]),
        peft("c", factors({"v": 1}), r=1, target_modules=["v"]),
    ]
    emacli.average(inputs, "soup", coefficients=[0.7, -0.2, 1.5])
    assert_updates("soup", summed(inputs, [0.7, -0.2, 1.5]))
    assert config_of("soup")["target_modules"] == ["q", "v", "words"]


def test_targets_that_no_list_of_words_describes():
    inputs = [peft("a", factors({"0.q": 4}), layers_to_transform=[0]), peft("b", factors({"1.q": 4}))]
    emacli.average(inputs[::-1], "soup")
    assert_updates("soup", summed(inputs))
    assert config_of("soup")["target_modules"] == ["0.q", "1.q"] and config_of("soup")["layers_to_transform"] is None


def test_a_coefficient_scales_the_update_and_keeps_the_config():
    emacli.average(peft("a", use_rslora=True), "out", coefficients=[-1])
    assert_updates("out", summed(["a"], [-1]))
    assert config_of("out") == config_of("a")


def test_an_input_with_no_share_adds_no_rank():
    inputs = [peft("a"), peft("b", r=2), peft("c", r=3)]
    emacli.average(inputs, "out", coefficients=[0.5, 0.5, 0])
    assert_updates("out", summed(inputs[:2]))
    assert config_of("out")["r"] == 6


@pytest.mark.parametrize("rank", [1, 4, 6, 100])
def test_truncation_is_the_best_at_its_rank_and_reports_the_loss(rank):
    lopsided = factors({"q": 4})
    inputs = [peft("a", {A: lopsided[A] * 1e-6, B: lopsided[B] * 1e6}), peft("b", r=8, lora_alpha=4)]
    whole = summed(inputs)["q"]
    report = emacli.average(inputs, "out", lora_rank=rank)
    assert_updates("out", {"q": best_at(rank, whole)})
    assert config_of("out")["r"] == min(rank, 12)
    lost = (whole - best_at(rank, whole)).norm() / whole.norm()
    assert any(f"lost {lost:.2%}" in note for note in report.notes) == (rank < 12)


def test_truncating_fewer_directions_than_the_rank():
    state = factors({"q": 4})
    inputs = [peft("a", state), peft("b", state | {B: 3 * state[B]})]
    emacli.average(inputs, "out", lora_rank=6)
    assert_updates("out", summed(inputs))
    emacli.average(inputs, "zero", lora_rank=6, coefficients=[3, -1])
    assert updates("zero")["q"].abs().max() < 1e-5


@pytest.mark.parametrize(("dtype", "within"), [(torch.float64, 1e-14), (torch.float16, 1e-3), (torch.bfloat16, 5e-3)])
def test_kohya_alphas_and_metadata(dtype, within):
    inputs = [kohya("a", 4, 1, dtype), kohya("b", 253, 16, dtype)]
    assert averaged(inputs)["lora_unet_conv.lora_up.weight"].dtype == dtype
    assert_updates("out.safetensors", summed(inputs), within)
    metadata = metadata_of("out.safetensors")
    assert metadata["ss_network_dim"] == "257"
    assert json.loads(metadata["ss_network_args"]) == {"conv_dim": "4", "conv_alpha": metadata["ss_network_alpha"]}
    alphas = {value.item() for name, value in load("out.safetensors").items() if name.endswith(".alpha")}
    assert alphas == {float(metadata["ss_network_alpha"])}


def test_an_alpha_that_bfloat16_cannot_hold():
    states = [factors({"q": rank}, ".lora_down.weight", ".lora_up.weight", "") for rank in (4, 253)]
    inputs = [kohya(name, 4, 1, torch.bfloat16, state) for name, state in zip("ab", states, strict=True)]
    assert averaged(inputs)["q.alpha"].item() == 257


def test_convolutions_truncate():
    inputs = [kohya("a", 4, 1), kohya("b", 4, 2)]
    assert averaged(inputs, "out.pt", lora_rank=3)["lora_unet_conv.lora_down.weight"].shape == (3, 6, 3, 3)
    assert_updates("out.pt", {path: best_at(3, update) for path, update in summed(inputs).items()})


@pytest.mark.parametrize("as_folders", [False, True])
def test_diffusers_metadata(as_folders):
    wanted, name = 0, "pytorch_lora_weights.safetensors"
    for folder, rank, alpha in (("a", 2, 8), ("b", 4, 2)):
        state = factors({"unet.q": rank}, prefix="")
        stated = {"unet.r": rank, "unet.lora_alpha": alpha, "unet.target_modules": ["q"], "unet.lora_dropout": 0.1}
        save(f"{folder}/optimizer.bin", {"state": {}})
        save_file(state, f"{folder}/{name}", {"lora_adapter_metadata": json.dumps(stated)})
        wanted += alpha / rank / 2 * updates(f"{folder}/{name}")["unet.q"]
    emacli.average(["a", "b"] if as_folders else [f"a/{name}", f"b/{name}"], "out")
    assert_updates(f"out/{name}", {"unet.q": wanted})
    rewritten = json.loads(metadata_of(f"out/{name}")["lora_adapter_metadata"])
    assert rewritten == stated | {"unet.r": 6, "unet.lora_alpha": 6}


def test_a_file_has_no_config_so_its_scale_is_one():
    inputs = [peft("a"), peft("b")]
    assert "rank 8, lora_alpha equal to the rank" in emacli.average(inputs, "out.safetensors").warnings[0]
    assert_updates("out.safetensors", summed(inputs))


@pytest.mark.parametrize(
    ("names", "pace"),
    [
        (["run/checkpoint-100", "run/checkpoint-200", "run/checkpoint-300"], 0.1),
        (["run/checkpoint-10", "run/checkpoint-90000"], 3),
        (["best", "last", "other"], 0.5),
    ],
)
def test_one_run_keeps_its_factors(names, pace):
    inputs = drifting(names, pace)
    wanted = weighted([load(name) for name in inputs], [1 / len(inputs)] * len(inputs))
    assert_close(averaged(inputs), wanted)
    if inputs[0].startswith("run"):
        assert_close(averaged("run"), wanted)
    emacli.average(inputs, "exact", lora="product")
    assert_updates("exact", summed(inputs))


@pytest.mark.parametrize("names", [["code", "chat"], ["task1", "task2"], ["x/checkpoint-100", "y/checkpoint-200"]])
def test_runs_that_share_their_start_are_not_one_run(names):
    start = torch.randn(4, 64)
    inputs = [peft(name, factors({"q": 4}) | {A: start + 0.05 * torch.randn(4, 64)}) for name in names]
    emacli.average(inputs, "soup")
    assert_updates("soup", summed(inputs))
    if names[0][-1].isdigit():
        emacli.average("task*" if names[0] == "task1" else "*/checkpoint-*", "globbed")
        assert_updates("globbed", summed(inputs))


def test_kohya_runs_are_told_apart_by_their_numbers():
    start = torch.randn(4, 64)

    def rank(*sessions):
        inputs = []
        for name, steps, session in zip(("style-000001", "style"), ("100", "200"), sessions, strict=True):
            state = {"q.lora_down.weight": start + 0.1 * torch.randn(4, 64), "q.lora_up.weight": torch.randn(48, 4)}
            inputs.append(kohya(name, 4, 4, state=state, ss_steps=steps, ss_session_id=session))
        return len(averaged(inputs)["q.lora_down.weight"])

    assert (rank("7", "7"), rank("7", "8")) == (4, 8)


def test_a_frozen_down_factor_needs_no_more_rank():
    down = torch.randn(4, 64)
    inputs = [peft(name, factors({"q": 4}) | {A: down}) for name in "ab"]
    emacli.average(inputs, "soup")
    assert_updates("soup", summed(inputs))
    assert config_of("soup")["r"] == 4


def test_factors_can_be_forced():
    inputs = [peft("a"), peft("b")]
    assert_close(averaged(inputs, lora="factors"), weighted([load("a"), load("b")], [0.5, 0.5]))
    assert "--lora factors" in refusal(inputs, "x", lora="factors", lora_rank=2)
    assert "no LoRA factors" in refusal(save("plain.pt", {"w": torch.ones(2)}), "x", lora_rank=2)


def test_whole_weights_and_biases():
    head, bias = f"{PREFIX}head.weight", f"{PREFIX}q.lora_B.bias"
    inputs = [peft(name, factors({"q": 4}) | {head: torch.randn(3, 48), bias: torch.randn(48)}) for name in "ab"]
    mean, result = weighted([load("a"), load("b")], [0.5, 0.5]), averaged(inputs, "soup")
    assert_updates("soup", summed(inputs))
    assert_close({name: result[name] for name in (head, bias)}, {head: mean[head], bias: 2 * mean[bias]})
    assert "whole weights" in refusal(inputs, "sum", coefficients=[1, 1])
    assert torch.equal(averaged(inputs, "sum", coefficients=[1, 1], copy="*head*")[head], load("b")[head])
    assert "--copy cannot" in refusal(inputs, "x", copy="*lora_A*")


@pytest.mark.parametrize(
    ("variant", "shapes"),
    [
        ("DoRA", {"lora_A.weight": (4, 64), "lora_B.weight": (48, 4), "lora_magnitude_vector": (48,)}),
        ("DoRA", {"lora_down.weight": (4, 64), "lora_up.weight": (48, 4), "dora_scale": (1, 64)}),
        ("LoHa", {"hada_w1_a": (48, 4), "hada_w1_b": (4, 64), "hada_w2_a": (48, 4), "hada_w2_b": (4, 64)}),
        ("LoKr", {"lokr_w1": (6, 8), "lokr_w2": (8, 8)}),
        ("do not multiply", {"lora_A.weight": (4, 8, 3, 3), "lora_B.weight": (48, 2, 1, 1)}),
    ],
)
def test_variants_average_only_within_a_run(variant, shapes):
    states = [{f"q.{name}": torch.randn(shape) for name, shape in shapes.items()} for _ in range(2)]
    seeds = [save(f"{name}.safetensors", state) for name, state in zip("ab", states, strict=True)]
    assert variant in refusal(seeds)
    later = {name: value + 0.1 * torch.randn_like(value) for name, value in states[0].items()}
    assert_close(averaged([seeds[0], save("c.safetensors", later)]), weighted([states[0], later], [0.5, 0.5]))


def test_different_base_models():
    inputs = [peft("a", base_model_name_or_path="org/base"), peft("b", base_model_name_or_path="org/instruct")]
    assert "org/instruct" in refusal(inputs)
    emacli.average(inputs, "forced", no_check=True)
    emacli.average(["a", peft("c", base_model_name_or_path="/models/org/base/")], "copy")
    assert "sdxl" in refusal([kohya(name, 4, 4, ss_base_model_version=name) for name in ("sdxl", "flux")])


def test_what_cannot_be_summed_or_written():
    inputs = [peft("a"), peft("b")]
    assert "--bundle" in refusal(inputs, "out", bundle=True)
    assert "pissa" in refusal(["a", peft("c", init_lora_weights="pissa")])
    assert "rank 4" in refusal(["a", peft("d", factors({"q": 2}))])
    assert "shape" in refusal(["a", peft("e", factors({"q": 4}, size=(48, 32)))])
    assert "different loaders" in refusal(["a", kohya("f", 4, 4)])
    assert "NaN" in refusal(["a", peft("g", factors({"q": 4}) | {A: torch.full((4, 64), torch.nan)})])
    assert "overflow" in refusal(inputs, coefficients=[1e6, 1], dtype="float16")


def test_outputs_in_memory():
    inputs, result = [peft("a"), peft("b")], {}
    emacli.average(inputs, result)
    assert_same_bits(result, averaged(inputs))
    model = factors({"q": 4})
    assert "--lora-rank" in refusal(inputs, model)
    emacli.average(inputs, model, lora_rank=4)
    assert_updates(peft("filled", model), {"q": best_at(4, summed(inputs)["q"])})
    emacli.average([load("a"), load("b")], "unscaled.pt")
    assert_updates("unscaled.pt", summed(inputs, [0.25, 0.25]))


def test_sweeps_and_tuning():
    inputs = drifting([f"run/checkpoint-{step}" for step in (100, 200, 300)])
    report = emacli.average("run", "ema-{}", decay=[0.99, 0.995], lora="product")
    assert len(report.outputs) == 2
    for output in report.outputs:
        assert_updates(output.path, summed(inputs, output.coefficients))
    wanted = summed(seeds := [peft(name) for name in "abc"])
    emacli.tune(seeds, "best", lambda path: (updates(path)["q"] - wanted["q"]).norm().item(), minimize=True)
    assert_updates("best", wanted)


def test_ranks_share_the_modules_and_report_the_whole_loss():
    inputs = [peft(name, factors({f"{layer}.q": 4 for layer in range(5)})) for name in "ab"]
    command = ["-m", "emacli", "average", *inputs, "--lora-rank", "3", "--distributed", "-o", "shared"]
    (out, err, code), _ = srun(command, command)
    assert code == 0 and "truncating 5 modules" in out + err, err
    assert_same_bits(load("shared"), averaged(inputs, lora_rank=3))


def test_bits_do_not_depend_on_threads(small_chunks):
    inputs = [peft(name, factors({f"{layer}.q": 4 for layer in range(24)})) for name in "abc"]
    usual = averaged(inputs, lora_rank=5, threads=1)
    small_chunks()
    assert_same_bits(averaged(inputs, lora_rank=5), usual)


def test_memory_stays_near_one_layer_and_torch_stays_unloaded(small_chunks):
    inputs = [peft(name, factors({f"{layer}.q": 4 for layer in range(64)}, size=(4096, 4096))) for name in "ab"]
    code = "import sys, emacli; emacli.average(['a', 'b'], 'first', lora_rank=6); print('torch' in sys.modules)"
    assert python(code).stdout.strip() == "False"
    small_chunks(slab=1 << 16, threads=1)
    emacli.average(inputs, "warm", lora_rank=6)
    tracemalloc.start()
    emacli.average(inputs, "out", lora_rank=6)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6  # the output has 12 MB, and one layer's product 67 MB


def test_bfloat16_rounds_as_torch_does():
    values = torch.cat([torch.randn(4096), 1 + torch.arange(8) / 256, torch.tensor([3.4e38, -torch.inf, 1e-40])])
    assert floats.encode(values.numpy(), dtypes.BFLOAT16).tobytes() == raw_bytes(values.bfloat16())
    assert np.isnan(floats.decode(floats.encode(np.array([np.nan]), dtypes.BFLOAT16), dtypes.BFLOAT16))
