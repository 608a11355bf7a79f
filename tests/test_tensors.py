"""Keys, ties, buffers, and what does not average linearly."""

import io
import json
from pathlib import Path

import pytest
import torch
from helpers import averaged, full, load, planned, refusal, save, weights
from torch import nn

import emacli


def pair(make, suffix="pt"):
    return [save(f"step_{n}.{suffix}", make(n)) for n in (1, 3)]


def test_tied_tensors_stay_tied():
    paths = pair(lambda n: dict.fromkeys(("emb", "head"), full(n)))
    assert {name: t[0] for name, t in averaged(paths).items()} == {"emb": 2, "head": 2}
    emacli.average(paths, "out.pt")
    result = load("out.pt")
    assert result["emb"].data_ptr() == result["head"].data_ptr() and result["head"][0] == 2


def test_tensors_tied_only_in_the_newest_are_computed_apart():
    paths = [save("1.pt", {"a": full(0), "b": full(2)}), save("2.pt", dict.fromkeys("ab", full(4)))]
    assert {name: t[0] for name, t in averaged(paths, "out.pt").items()} == {"a": 2, "b": 3}


@pytest.mark.parametrize(
    "keys",
    [
        ("model.a", "head.b"),
        ("module.w", "head.w"),
        ("ema.weight", "fc.weight", "vq.ema_w", "vq.w"),
        ("enc.w", "vq_ema.embedding", "other_ema.w"),
        ("block.conv.weight", "block.bn.weight", "ema.conv.weight"),
        ("embedding", "ema_embedding", "ema_count"),
        ("ema.decay", "ema.proj.weight", "head.weight"),
    ],
)
def test_real_names_are_kept(keys):
    assert tuple(averaged(pair(lambda n: {key: full(n) for key in keys}), "out.pt")) == keys


def test_wrapper_prefixes():
    names = ["a.w", "module.a.w", "_orig_mod.module.a._checkpoint_wrapped_module._fsdp_wrapped_module.w"]
    paths = [save(f"{n}.pt", {name: full(n)}) for n, name in enumerate(names)]
    assert list(averaged(paths)) == ["a.w"]
    assert list(averaged(paths, keep_prefix=True)) == names[-1:]


def test_missing_keys():
    paths = [save("1.pt", {"a": full(1), "old": full(1)}), save("2.pt", {"a": full(3), "new": full(7)})]
    assert refusal(paths).startswith("1.pt: it lacks 1 key that 2.pt has: new")
    assert {name: t[0] for name, t in averaged(paths, missing="copy").items()} == {"a": 2, "new": 7}


def test_shapes_and_kinds_must_agree():
    assert "'w' has shape (1,), but (3,)" in refusal(pair(lambda n: {"w": full(1, (n,))}))
    assert "'w' is int64" in refusal(pair(lambda n: {"w": full(1, dtype=torch.int64 if n == 1 else torch.float32)}))


def test_copy_and_buffers():
    paths = pair(lambda n: {"bn.weight": full(n), "bn.running_mean": full(n), "head.w": full(n)})
    assert [t[0] for t in averaged(paths, "out.pt").values()] == [2, 2, 2]
    assert [t[0] for t in averaged(paths, "out.pt", buffers="copy", copy="head.*").values()] == [2, 3, 3]
    assert "matches no tensor" in refusal(paths, "x.pt", copy="tail.*")


def test_a_pickled_module_says_which_are_buffers():
    def module(n):
        layer = nn.Linear(1, 1)
        layer.register_buffer("scale", full(n))
        return layer

    assert averaged(pair(module), buffers="copy")["scale"][0] == 3


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_vectors_are_copied_and_the_output_loads(wrap):
    states = {n: nn.Sequential(wrap(nn.Linear(3, 4))).state_dict() for n in (1, 3)}
    emacli.average(pair(states.get), "out.pt")
    result = load("out.pt")
    assert [name.endswith(("_u", "_v")) for name in result] == [result[name].equal(states[3][name]) for name in result]
    assert result._metadata == states[3]._metadata
    nn.Sequential(wrap(nn.Linear(3, 4))).load_state_dict(result, strict=True)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantized_weights(dtype):
    def state(code, n):
        return {"q.weight": full(code, (2, 2)).to(dtype), "q.weight_scale": full(0.1), "head.weight": full(n)}

    assert "Quantized" in refusal(pair(lambda n: state(n, n)))
    assert "Quantized" in refusal(pair(lambda n: {"w": full(n).to(dtype), "w_scale": full(n)}))
    result = averaged(pair(lambda n: state(1, n)), dtype="bfloat16")
    assert [t.dtype for t in map(result.get, state(1, 1))] == [dtype, torch.float32, torch.bfloat16]


def test_lora_factors_need_one_rank_and_alpha():
    def lora(rank, alpha):
        return {
            "a.lora_down.weight": full(1, (rank, 4)),
            "a.lora_up.weight": full(1, (4, rank)),
            "a.alpha": full(alpha, ()),
        }

    assert "rank" in refusal(pair(lambda n: lora(n, 1)), lora="factors")
    assert "alpha" in refusal(pair(lambda n: lora(2, n)), lora="factors")
    assert "LoRA factors" in planned(pair(lambda n: lora(2, 1))).notes[0]


def test_peft_alpha_must_agree():
    for n in (1, 2):
        save(f"run/checkpoint-{n}/adapter_model.safetensors", {"m.lora_A.weight": full(n)})
        Path(f"run/checkpoint-{n}/adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 8 * n}))
    assert "lora_alpha = 8" in refusal("run", lora="factors")


def test_plain_extra_state_reaches_a_torch_file():
    paths = pair(lambda n: weights(n) | {"a._extra_state": {"n": n, "data": b"\xff"}, "b._extra_state": io.BytesIO()})
    report = emacli.average(paths, "out.pt")
    assert load("out.pt")["a._extra_state"] == {"n": 3, "data": b"\xff"}
    assert "b._extra_state" in report.warnings[0]


def test_sparse_tensors_are_refused_not_dropped():
    assert "'s' is not one dense array" in refusal(save("a.pt", weights(1) | {"s": torch.eye(2).to_sparse()}))
    assert (
        averaged(save("b.pt", {"model": weights(1), "extra": {"s": torch.eye(2).to_sparse()}})).keys()
        == weights(1).keys()
    )


def twins(n):
    return {"unet.w": full(n), "unet_ema.w": full(-n), "vae.w": full(10 * n)}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"unet.w": 2, "vae.w": 20}),
        ({"source": "ema"}, {"unet.w": -2, "vae.w": 20}),
        ({"module": "unet"}, {"w": 2}),
        ({"keys": "ema"}, {"unet_ema.w": 2, "vae.w": 20}),
        ({"keys": "ema", "ema_suffix": "_ema2", "ema_module": "vae"}, {"unet.w": 2, "vae_ema2.w": 20}),
        ({"keys": "both"}, {"unet.w": 3, "unet_ema.w": 2, "vae.w": 30}),
        ({"keys": "both", "source": "ema"}, {"unet.w": 3, "unet_ema.w": -2, "vae.w": 30}),
    ],
)
def test_key_styles(options, expected):
    assert {name: t[0] for name, t in averaged(pair(twins), **options).items()} == expected


@pytest.mark.parametrize("keys", ["ema", "both"])
@pytest.mark.parametrize(
    "names", [("a.w", "b.w"), ("gain", "b.w"), ("weight", "bias"), ("_p.w", "a__b.w"), ("norm.w", "fc.w")]
)
def test_extract_ema_reads_renamed_outputs_back(keys, names):
    suffix = "_ema2" if "b.w" in names else "_ema"
    emacli.average(
        pair(lambda n: {name: full(n) for name in names}), "renamed.safetensors", keys=keys, ema_suffix=suffix
    )
    emacli.extract_ema("renamed.safetensors", "ema.pt")
    assert {name: t[0] for name, t in load("ema.pt").items()} == dict.fromkeys(names, 2)
