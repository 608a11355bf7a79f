"""Runs every recipe in docs/trainers.md on a whole run folder, with counts cut to suit its three saves."""

import io
import re
import shlex
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch
import trainer_runs as runs
from helpers import ROOT, load

PAGE = (ROOT / "docs" / "trainers.md").read_text("utf-8")
RECIPES = dict(re.findall(r"^\| (.+?) \| `emacli (.+)` \|$", PAGE, re.M))
BOTH = ("layer.weight", "layer.bias")
HF = ["config.json", "generation_config.json", "model.safetensors", *runs.TOKENIZER]
PEFT = ["README.md", "adapter_config.json", "adapter_model.safetensors", *runs.TOKENIZER]
LITGPT = [*runs.LLAMA, *runs.TOKENIZER, "model_config.yaml", "hyperparameters.yaml"]
TRAINER, BY_METRIC, WSM = "Hugging Face Trainer, PEFT", "the same, by a metric", "torchtitan, DeepSpeed"


def at(file, *keys):
    """Reads a state dict as the trainer's loader would: by the file's name, and then by its keys."""

    def read():
        if file.endswith(".safetensors"):
            return load(file)
        if file.endswith(".zip"):
            return torch.load(io.BytesIO(zipfile.ZipFile(file).read(keys[0])))
        with runs.importable():
            state = torch.load(file, weights_only=False)
        for key in keys:
            state = state[key]
        return state.state_dict() if isinstance(state, torch.nn.Module) else state

    return read


def flat(value, prefix=""):
    return {prefix + name: value for name in BOTH}


def case(label, write, used, read, values, files=None, name=None):
    return pytest.param(label, write, used, read, values, files, id=name or write.__name__)


MERGED, ADAPTER = at("merged/model.safetensors"), at("merged/adapter_model.safetensors")
LIT_MODEL = at("merged/lit_model.pth", "model")
KOHYA = {f"lora_unet_layer.{k}": v for k, v in (("lora_down.weight", 2.5), ("lora_up.weight", 2.5), ("alpha", 1))}
SAC = flat(2.5, "actor.") | flat(2.5, "critic.") | flat(3, "critic_target.")
# Where a profile decides the shares, the values are a function of the reported coefficients.
CASES = [
    case(TRAINER, runs.hf_trainer, 2, MERGED, flat(2.5), HF),
    case(TRAINER, runs.peft, 2, ADAPTER, dict.fromkeys(runs.peft_lora(0), 2.5), PEFT),
    case(BY_METRIC, runs.hf_trainer, 2, MERGED, flat(1.5), HF),
    case("Lightning", runs.lightning, 3, at("averaged.ckpt", "state_dict"), (1, 2, 3)),
    case("mmengine", runs.mmengine, 1, at("ema.pth"), flat(3.5)),
    case("LakonLab, mmgen", runs.lakonlab, 1, at("ema.safetensors"), flat(3.5)),
    case(
        *("diffusers", runs.diffusers, 1, at("unet/diffusion_pytorch_model.safetensors"), flat(3.5)),
        ["config.json", "diffusion_pytorch_model.safetensors"],
    ),
    case("kohya", runs.kohya, 2, at("style.safetensors"), KOHYA),
    case("timm", runs.timm, 2, at("averaged.pth"), flat(2.5)),
    case("fairseq", runs.fairseq, 2, at("averaged.pt", "extra_state", "ema"), flat(2.5)),
    case(WSM, runs.torchtitan, 2, MERGED, (2, 3), ["model.safetensors"]),
    case(WSM, runs.deepspeed_zero2, 2, MERGED, (2, 3), ["model.safetensors"]),
    case("EDM2", runs.edm2, None, at("ema.safetensors"), flat(3.25)),
    case("ema-pytorch `PostHocEMA`", runs.ema_pytorch_post_hoc, 6, at("ema.pt"), (1.5, 1.25, 2.5, 2.25, 3.5, 3.25)),
    case("icefall", runs.icefall, 3, at("window.pt"), flat(4.5)),
    case("litgpt", runs.litgpt, 2, LIT_MODEL, flat(2.5), [*LITGPT, "lit_model.pth"]),
    case("litgpt", runs.litgpt_full, 2, LIT_MODEL, flat(2.5), [*LITGPT, "lit_model.pth", "prompt_style.yaml"]),
    case(
        *("litgpt", runs.litgpt_lora, 2, at("merged/lit_model.pth.lora", "model")),
        *({"layer.lora_A": 2.5, "layer.lora_B": 2.5}, [*LITGPT, "lit_model.pth.lora", "prompt_style.yaml"]),
    ),
    case("torchtune", runs.torchtune, 2, MERGED, flat(2.5, "model."), [*HF, "original_repo_id.json"]),
    case("torchtune", runs.torchtune_0_6, 2, MERGED, flat(2.5, "model."), [*HF, "original_repo_id.json"]),
    case(
        *("torchtune", runs.torchtune_lora, 2, MERGED, flat(2.5, "model.")),
        ["original_repo_id.json", *HF, "adapter_config.json", "adapter_model.pt", "adapter_model.safetensors"],
    ),
    case("OLMo-core", runs.olmo_core, 3, at("averaged.safetensors"), flat(2)),
    case("OLMo-core", runs.olmo_core_merged, 3, at("averaged.safetensors"), flat(2)),
    case("nanoGPT", runs.nanogpt, 1, at("out/ckpt.pt", "model"), flat(3, "_orig_mod.")),
    case("NeMo", runs.nemo, 2, at("averaged.ckpt", "state_dict"), flat(1.5)),
    case("ESPnet", runs.espnet, 2, at("averaged.pth"), flat(1.5)),
    case("ESPnet", partial(runs.espnet, epochs=10), 2, at("averaged.pth"), flat(1.5), name="espnet_10_epochs"),
    case("ultralytics", runs.ultralytics, 2, at("averaged.pt", "ema"), flat(2)),
    case(
        *("ultralytics", partial(runs.ultralytics, save_period=2), 2, at("averaged.pt", "model"), flat(2.75)),
        name="ultralytics_best_between_saves",
    ),
    case("stable-baselines3", runs.stable_baselines3, 2, at("averaged.zip", "policy.pth"), SAC),
    case("stable-baselines3", runs.stable_baselines3_ppo, 2, at("averaged.zip", "policy.pth"), flat(2.5)),
]


def test_every_recipe_has_a_case():
    assert RECIPES.keys() == {own.values[0] for own in CASES}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("label", "write", "used", "read", "values", "files"), CASES)
def test_recipe(cli, label, write, used, read, values, files):
    write(Path("run"))
    arguments = shlex.split(re.sub(r"(--last|--best) \d+", r"\1 2", RECIPES[label]))
    report = cli(*arguments, "--json").json
    assert used in (None, len(report["inputs"]))
    if isinstance(values, tuple):
        values = flat(sum(c * v for c, v in zip(report["outputs"][0]["coefficients"], values, strict=True)))
    found = {name: tensor.unique().item() for name, tensor in read().items()}
    assert found == pytest.approx(values, rel=1e-3)
    if files:
        folder = Path(arguments[-1])
        assert {path.name for path in folder.iterdir() if "emacli" not in path.name} == set(files)
