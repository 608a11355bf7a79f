"""An EMA that is saved as a list without names. The reference is the order of `named_parameters()`."""

import pytest
import torch
from helpers import assert_same_bits, extracted, full, refusal, save
from torch import nn

import emacli
from emacli.recognise import ema_lists


def trained(model, alike=lambda name: False):
    """Raw weights and an EMA near them. The values of the tensors that are `alike` are constants, and tell nothing."""
    torch.manual_seed(0)
    raw, ema = {}, {}
    for number, (name, start) in enumerate(model.named_parameters()):
        drift = 0.01 * torch.randn_like(start)
        raw[name] = start.detach() + drift
        ema[name] = start.detach() + 0.8 * drift + 0.002 * torch.randn_like(start)
        if alike(name):
            raw[name], ema[name] = torch.ones_like(start), torch.full_like(start, 1 + number / 1000)
    return raw, ema


def transformer(layers=12):
    """Its layers start as copies of each other, and there are enough for `10` to sort before `2`."""
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), layers)


def blocks(*layers):
    def layer(name):
        return nn.LayerNorm(32) if name.startswith("norm") else nn.Linear(32, 32)

    return nn.Sequential(*(nn.ModuleDict([(name, layer(name)) for name in layers]) for _ in range(12)))


def accelerate(raw, listed, key="shadow_params"):
    save("checkpoint_1/model.safetensors", raw)
    save("checkpoint_1/custom_checkpoint_0.pkl", {"decay": 0.99, key: list(listed)})
    save("checkpoint_1/random_states_0.pkl", {})
    return "checkpoint_1"


@pytest.mark.parametrize("key", ["shadow_params", "kuvazo"])
def test_beside_safetensors(key):
    raw, ema = trained(transformer())
    assert_same_bits(extracted(accelerate(raw, ema.values(), key)), ema)


def test_frozen_layers_need_no_flag():
    raw, ema = trained(nn.Sequential(*(nn.Linear(32, 32) for _ in range(6))))
    tracked = {name: tensor for name, tensor in ema.items() if name[0] in "134"}
    path = save("a.pt", {"model": raw, "ema": {"shadow_params": list(tracked.values())}})
    assert_same_bits(extracted(path), raw | tracked)


def test_values_overrule_an_order_that_fits_by_chance():
    raw, ema = trained(nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(4))))
    assert_same_bits(extracted(save("a.pt", {"model": raw, "ema": list(ema.values())[::-1]})), ema)


def test_alike_tensors_take_their_names_from_their_neighbours():
    raw, ema = trained(blocks("norm", "up", "down"), lambda name: "norm" in name or "bias" in name)
    assert_same_bits(extracted(accelerate(raw, ema.values())), ema)


def test_two_alike_norms_in_a_block_are_refused():
    raw, ema = trained(blocks("norm_b", "up", "norm_a", "down"), lambda name: "norm" in name)
    assert "values do not tell" in refusal(accelerate(raw, ema.values()), command=emacli.extract_ema)


def test_equal_entries_may_take_any_name():
    raw, ema = trained(blocks("norm_b", "up", "norm_a", "down"), lambda name: "norm" in name)
    ema |= {name: tensor for name, tensor in raw.items() if "norm" in name}
    assert_same_bits(extracted(accelerate(raw, ema.values())), ema)


def test_biases_in_a_group_of_their_own_are_not_guessed():
    raw, ema = trained(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), lambda name: "bias" in name)
    listed = [ema[name] for name in ("0.weight", "1.weight", "0.bias", "1.bias")]
    assert "values do not tell" in refusal(accelerate(raw, listed), command=emacli.extract_ema)


def test_a_frozen_copy_of_the_start_does_not_attract_a_slow_ema():
    start, drift = torch.randn(2, 32, 32, generator=torch.Generator().manual_seed(0))
    raw = {"base.weight": start, "tuned.weight": start + 0.1 * drift}
    path = save("a.pt", {"model": raw, "ema": [start + 0.01 * drift]})
    assert "--frozen" in refusal(path, command=emacli.extract_ema)


def test_constants_are_matched_by_their_shapes_alone():
    path = accelerate({"b.weight": full(1, (2, 3)), "a.weight": full(1)}, [full(2, (2, 3)), full(3)])
    assert_same_bits(extracted(path), {"b.weight": full(2, (2, 3)), "a.weight": full(3)})
    path = accelerate({"b.weight": full(1), "a.weight": full(5)}, [full(2), full(6)])
    assert "values do not tell" in refusal(path, command=emacli.extract_ema)


def test_each_tensor_is_read_once(monkeypatch):
    raw, ema = trained(nn.Sequential(*(nn.Linear(32, 32) for _ in range(500))))
    reads, head = [], ema_lists.head
    monkeypatch.setattr(ema_lists, "head", lambda tensor, count: reads.append(tensor) or head(tensor, count))
    assert_same_bits(extracted(accelerate(raw, ema.values())), ema)
    assert len(reads) <= len(raw) + len(ema)
