"""PEFT and diffusers write the adapters, load emacli's result, and say what it adds to each weight."""

import pytest
import torch
from helpers import refusal
from torch import nn

import emacli

pytestmark = pytest.mark.frameworks


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.conv, self.head = nn.Embedding(40, 32), nn.Conv2d(8, 16, 3), nn.Linear(32, 3)
        self.q, self.block = nn.Linear(32, 32), nn.ModuleDict({name: nn.Linear(32, 48) for name in "qv"})


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    return model


def deltas(model):
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "get_delta_weight")}
    return {name: layer.get_delta_weight(layer.active_adapters[0]).detach().double() for name, layer in layers.items()}


def assert_sum(model, inputs, coefficients, rank=None):
    found = deltas(model)
    assert found.keys() == {name for own in inputs for name in own}
    for name, delta in found.items():
        wanted = sum(share * own.get(name, 0) for share, own in zip(coefficients, inputs, strict=True)).flatten(1)
        left, values, right = torch.linalg.svd(wanted, full_matrices=False)
        wanted = left[:, :rank] * values[:rank] @ right[:rank]
        assert (delta.flatten(1) - wanted).norm() < 1e-5 * wanted.norm(), name


@pytest.mark.parametrize("rank", [None, 3])
def test_peft_loads_a_soup(rank):
    peft = pytest.importorskip("peft")
    configs = {
        "a": {"r": 4, "lora_alpha": 8, "target_modules": ["q", "conv"], "rank_pattern": {"^q": 2}},
        "b": {"r": 3, "use_rslora": True, "target_modules": ["q", "words", "conv"], "alpha_pattern": {"conv": 5}},
        "c": {"r": 2, "lora_alpha": 1, "target_modules": r"block\..*"},
    }
    inputs, heads = [], []
    for name, config in configs.items():
        model = trained(peft.get_peft_model(Network(), peft.LoraConfig(modules_to_save=["head"], **config)))
        model.save_pretrained(name, save_embedding_layers=False)
        inputs.append(deltas(model))
        heads.append(model.head.weight)
    emacli.average(list(configs), "soup", lora_rank=rank)
    model = peft.PeftModel.from_pretrained(Network(), "soup")
    assert_sum(model, inputs, [1 / 3] * 3, rank)
    torch.testing.assert_close(model.head.weight, sum(heads) / 3)


@pytest.mark.parametrize(("kind", "options"), [("Lora", {"use_dora": True}), ("LoHa", {}), ("LoKr", {})])
def test_peft_variants_of_different_seeds(kind, options):
    peft = pytest.importorskip("peft")
    for name in "ab":
        config = getattr(peft, f"{kind}Config")(target_modules=["q", "v"], **options)
        trained(peft.get_peft_model(Network(), config)).save_pretrained(name)
    assert "no adapter holds the exact sum" in refusal(["a", "b"], "soup")


def unet():
    return pytest.importorskip("diffusers").UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
        cross_attention_dim=16,
    )


@pytest.mark.parametrize("style", ["model", "pipeline", "no metadata", "kohya"])
def test_diffusers_loads_a_soup(style):
    peft, loaders = pytest.importorskip("peft"), pytest.importorskip("diffusers.loaders")
    from diffusers.utils import convert_state_dict_to_kohya
    from safetensors.torch import save_file

    pipeline, file, inputs = loaders.StableDiffusionLoraLoaderMixin, "pytorch_lora_weights.safetensors", []
    for name, rank, targets in (("a", 2, ["to_q", "conv1"]), ("b", 4, ["to_q", "to_v"])):
        alpha = rank if style in ("no metadata", "kohya") else 3
        model, config = unet(), peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets)
        model.add_adapter(config)
        inputs.append(deltas(trained(model)))
        state = peft.get_peft_model_state_dict(model)
        if style == "model":
            model.save_lora_adapter(name)
        else:
            metadata = config.to_dict() if style == "pipeline" else None
            pipeline.save_lora_weights(name, state, unet_lora_adapter_metadata=metadata)
        if style == "kohya":
            save_file(convert_state_dict_to_kohya({f"unet.{k}": v for k, v in state.items()}), f"{name}/{file}")
    emacli.average(["a", "b"], "soup", coefficients=[0.8, -0.5])
    model = unet()
    if style == "model":
        model.load_lora_adapter("soup", prefix=None, weight_name=file)
    else:
        state, alphas, metadata = pipeline.lora_state_dict("soup", weight_name=file, return_lora_metadata=True)
        pipeline.load_lora_into_unet(state, alphas, model, metadata=metadata)
    assert_sum(model, inputs, [0.8, -0.5])
