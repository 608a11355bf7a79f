"""Which weights are the EMA. Raw weights are 1 and the EMA's are 2, in layouts that the corpus lacks."""

import argparse
import pickle
from pathlib import Path

import pytest
import torch
from helpers import averaged, extracted, full, load, refusal, save, weights
from torch import nn

import emacli

RAW, EMA, COUNT = weights(1), weights(2), torch.tensor(12)


def under(prefix, state, join="."):
    return {prefix + name.replace(".", join): tensor.clone() for name, tensor in state.items()}


def mmcv(config, plain, shadow, **meta):
    meta = {"iter": 12, "mmcv_version": "1.7.2", "config": config} | meta
    return {"meta": meta, "state_dict": plain | under("ema_", shadow, "_")}


def layer(value):
    module = nn.Sequential()
    module.layer = nn.Linear(3, 2)
    module.load_state_dict(weights(value))
    return module


YOLOX = "custom_hooks = [dict(type='SyncNormHook', priority=48), dict(type='ExpMomentumEMAHook', priority=49)]"
LAYOUTS = {
    "siblings": ({"model": RAW, "ema": EMA}, ""),
    "camel case": ({"netG": RAW, "netD": {"d.w": full(9)}, "netG_EMA": EMA}, ""),
    "wrapped": ({"model": under("module.", RAW), "ema_state": under("_orig_mod.", EMA), "loss": full(0.1, ())}, ""),
    "ema class": ({"net": RAW, "ema": {"decay": 0.9, "shadow": EMA, "backup": weights(7)}}, ""),
    "live model inside": ({"model": RAW, "ema": {"original": weights(1), "shadow": EMA}}, ""),
    "helper object": ({"ema": argparse.Namespace(model=layer(1), shadow=EMA, decay=0.9)}, ""),
    "wrapper module": ({"model": RAW, "ema": under("model.", RAW) | under("ema_model.", EMA)}, ""),
    "other averages": ({"model": RAW, "swa_model": weights(7), "best_ema": weights(8), "ema": EMA}, ""),
    "numbered by decay": ({"model": RAW, "ema9999": EMA, "ema999": weights(7)}, ""),
    "reward model": ({"reward_model": RAW, "reward_model_ema": EMA}, ""),
    "flat ema": (under("model.", RAW) | under("ema.", EMA), "model."),
    "dashes": ({"model": RAW, "ema": under("", EMA, "-")}, ""),
    "private name": (under("_model.", RAW) | under("_model_ema.", EMA), "_model."),
    "ema attribute": ({"net": RAW, "ema": under("averaged.", EMA)}, ""),
    "callback": ({"state_dict": RAW, "callbacks": {"EMACallback": {"ema_state_dict": EMA}}}, ""),
    "swa": ({"model": RAW, "swa_model": under("module.", EMA) | {"n_averaged": COUNT}}, ""),
    "flat root": (RAW | {"ema": EMA}, ""),
    "mmagic": (
        {"state_dict": under("generator.", RAW) | under("generator_ema.module.", EMA) | {"generator_ema.steps": COUNT}},
        "generator.",
    ),
    "mmgen": (
        {"meta": {"iter": 12}, "state_dict": under("generator.", RAW) | under("generator_ema.", EMA)},
        "generator.",
    ),
    "deep twins": (under("net.unet.", RAW) | under("net.unet_ema.", EMA), "net.unet."),
    "mmdet": (mmcv(YOLOX, EMA, RAW), ""),
    "scepter flat": ({"model": under("model.", RAW) | under("model_ema.", EMA)}, "model."),
    "ldm autoencoder": ({"state_dict": RAW | under("model_ema.", EMA, "") | {"model_ema.num_updates": COUNT}}, ""),
    "data2vec 2": ({"model": under("blocks.", RAW) | {"_ema": EMA}}, "blocks."),
    "lucidrains": (
        {
            "step": 12,
            "model": RAW,
            "ema": under("ema_model.", EMA)
            | under("online_model.", RAW)
            | {"initted": torch.tensor(True), "step": COUNT},
        },
        "",
    ),
    "ema-pytorch inside a module": (
        {
            "state_dict": under("model.", RAW)
            | under("ema.ema_model.", EMA)
            | under("ema.online_model.", RAW)
            | {"ema.step": COUNT}
        },
        "model.",
    ),
    "torchvision": (
        {
            "model": RAW,
            "model_ema": under("module.", EMA) | {"n_averaged": COUNT},
            "args": argparse.Namespace(model_ema_steps=32),
        },
        "",
    ),
    "RT-DETR": ({"model": RAW, "ema": {"module": EMA, "updates": 12}, "last_epoch": 2}, ""),
    "DiT": ({"model": RAW, "ema": EMA, "opt": {"state": {0: {"exp_avg": full(9)}}, "param_groups": []}}, ""),
    "torch-ema": (
        {"model": RAW, "ema": {"shadow_params": list(EMA.values()), "collected_params": list(weights(7).values())}},
        "",
    ),
    "NeMo groups": (
        {
            "state_dict": RAW,
            "optimizer_states": [
                {"opt": {"param_groups": [{"params": [0]}, {"params": [1]}]}, "ema": tuple(EMA.values())[::-1]}
            ],
        },
        "",
    ),
    "Composer dict": (
        {
            "state": {
                "model": EMA,
                "algorithms": {
                    "EMA": {
                        "ema_weights_active": True,
                        "ema_model": {"named_parameters_dict": RAW, "named_buffers_dict": {}},
                    }
                },
            }
        },
        "",
    ),
}


def values(state):
    return {name: tensor.flatten()[0].item() for name, tensor in state.items()}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(name):
    state, prefix = LAYOUTS[name]
    path = save("epoch_3.pth", state)
    assert values(extracted(path)) == values(under(prefix, EMA))
    assert values(averaged(path)) == values(under(prefix, RAW))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_stylegan_plain_pickle(protocol):
    Path("network-snapshot-000200.pkl").write_bytes(
        pickle.dumps({"G": layer(1), "D": layer(9), "G_ema": layer(2)}, protocol)
    )
    assert values(extracted("network-snapshot-000200.pkl")) == values(EMA)
    assert values(averaged("network-snapshot-000200.pkl")) == values(RAW)
    assert emacli.inspect("network-snapshot-000200.pkl").checkpoint.step == 200_000


@pytest.mark.parametrize(
    ("state", "prefix"),
    [
        ({"model": None, "ema": EMA}, ""),
        ({"state_dict": under("unet_ema.", EMA)}, "unet."),
        (under("ema_model.", EMA), ""),
    ],
)
def test_an_ema_without_raw_weights(state, prefix):
    assert values(extracted(save("a.pt", state))) == values(averaged("a.pt")) == values(under(prefix, EMA))


def no_ema(state, name="a.pt", **options):
    return refusal(save(name, state), command=emacli.extract_ema, **options)


def test_no_ema_is_never_replaced_by_raw_weights():
    assert "no EMA. Found: raw (at state_dict, 2 tensors)" in no_ema({"state_dict": RAW, "ema": None})
    assert "no EMA" in no_ema(RAW, "ema.pt")
    assert "no EMA" in no_ema({"model": RAW, "model_no_ema": EMA})
    assert "not started" in no_ema({"model": RAW, "ema": {"module": EMA, "updates": 0}})
    assert "match none" in no_ema(under("model_ema.", EMA, "") | {"model_ema.decay": full(0.9, ())})


def test_a_nameless_list_needs_a_unique_match():
    state = {"model": {f"p{i}.w": full(1) for i in range(3)}, "ema": {"shadow_params": [full(2), full(3)]}}
    message = no_ema(state)
    assert all(part in message for part in ("2 tensors", "3 parameters", "(2,)", "--frozen"))
    assert values(extracted("a.pt", frozen="p1.*")) == {"p0.w": 2, "p1.w": 1, "p2.w": 3}


def test_untracked_tensors_come_from_raw_and_ties_from_the_ema():
    raw = {"bn.running_mean": full(5)} | dict.fromkeys(("emb.w", "head.w"), full(1))
    report = emacli.extract_ema(save("a.pt", {"model": raw, "ema": {"emb.w": full(2)}}), "out.pt")
    assert values(load("out.pt")) == {"bn.running_mean": 5, "emb.w": 2, "head.w": 2}
    assert "1 tensor that the EMA does not track" in report.notes[0]


def test_mmcv_without_a_config_cannot_be_decided():
    message = no_ema(mmcv("", RAW, EMA), "epoch_3.pth")
    assert "--source" in message and "state_dict.ema_*" in message and "--source" in refusal("epoch_3.pth")
    assert values(extracted("epoch_3.pth", source="state_dict.ema_*")) == values(EMA)
    assert values(extracted("epoch_3.pth", source="state_dict")) == values(RAW)


def test_several_models_need_a_source():
    path = save("a.pt", {"nets": {"student": RAW, "rival": weights(9)}, "step": 3})
    assert "nets.student (2 tensors), nets.rival (2 tensors)" in refusal(path)
    for source in ("nets.student", "nets/student", "nets > student"):
        assert values(averaged(path, source=source)) == values(RAW)
    assert values(averaged(path, source="nets")) == values(under("student.", RAW) | under("rival.", weights(9)))


def test_each_model_may_have_its_own_ema():
    state = {"G": under("g.", RAW), "G_ema": under("g.", EMA), "D": under("d.", RAW), "D_ema": under("d.", weights(3))}
    assert "G_ema" in no_ema(state)
    assert values(extracted("a.pt", source="D_ema")) == values(under("d.", weights(3)))


def test_several_checkpoints_in_one_call():
    paths = [save(f"run/epoch_{n}.pth", {"model": RAW, "ema": weights(n)}) for n in (2, 3)]
    assert "{}" in refusal(paths, command=emacli.extract_ema)
    report = emacli.extract_ema(paths, "ema/{}.pt", dtype="bf16")
    assert [output.path for output in report.outputs] == [str(Path(f"ema/epoch_{n}.pt")) for n in (2, 3)]
    assert load("ema/epoch_3.pt")["layer.bias"].equal(full(3, dtype=torch.bfloat16))


def test_a_model_saved_in_parts():
    path = save("a.pt", {"model": {"enc": RAW, "dec": weights(1)}, "ema": {"enc": EMA, "dec": weights(3)}})
    assert values(extracted(path)) == values(under("enc.", EMA) | under("dec.", weights(3)))


def test_statistics_and_aliases_are_not_an_ema():
    assert "no EMA" in no_ema({"model": RAW, "grad_ema": EMA})
    assert "no EMA" in no_ema({"model": RAW, "ema": dict(RAW)})
    assert "no EMA" in no_ema(RAW | {"vq_ema.embedding": full(2)})


def test_an_export_without_the_raw_twin():
    path = save("a.pt", under("diffusion_ema.", EMA) | under("diffusion_ema2.", weights(7)) | under("vae.", RAW))
    assert values(extracted(path)) == values(under("diffusion.", EMA) | under("vae.", RAW))
    assert averaged(path).keys() == load(path).keys()


@pytest.mark.parametrize("names", [("model_5.pt", "model_5_ema.pt"), ("model.safetensors", "ema.safetensors")])
def test_a_side_file_beside_its_raw_twin(names):
    save(f"step_5/{names[0]}", RAW)
    assert values(extracted(save(f"step_5/{names[1]}", EMA))) == values(extracted("step_5")) == values(EMA)


def test_a_bundle_finds_the_chosen_models_own_slot():
    save("a.pt", {"G": under("g.", RAW), "G_ema": under("g.", EMA), "D": under("d.", RAW), "D_ema": under("d.", EMA)})
    emacli.average("a.pt", "b.pt", source="G", coefficients=[5], bundle=True)
    assert [next(iter(values(state).values())) for state in load("b.pt").values()] == [1, 5, 1, 2]


def test_data2vec_2_shadows_its_own_blocks():
    model = under("blocks.", RAW) | under("context_encoder.blocks.", RAW) | {"_ema": EMA}
    path = save("a.pt", {"model": model, "optimizer_history": [{"num_updates": 5}]})
    assert values(extracted(path)) == values(under("blocks.", EMA) | under("context_encoder.blocks.", RAW))
    assert "several submodules" in no_ema({"model": model})


def test_the_user_may_vouch_for_a_file_named_as_an_ema():
    assert values(extracted(save("ema_100.pt", EMA), source="ema")) == values(EMA)


def test_a_files_name_never_outranks_its_own_empty_ema_entry():
    assert "no EMA" in no_ema({"state_dict": RAW, "ema": None}, "ema_100.pt", source="ema")


def test_a_long_log_of_tensors_hides_no_weights():
    log = [{"loss": full(0.5, ())} for _ in range(1500)]
    path = save("a.pt", {"ema": EMA, "history": log, "model": RAW})
    assert values(averaged(path)) == values(RAW) and values(extracted(path)) == values(EMA)
