"""torchao's float8 training keeps each weight, at full precision, inside a tensor subclass."""

import sys
import types

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import assert_close, averaged, refusal, save, weighted

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def wrap(monkeypatch):
    """Wraps a tensor in a subclass that is pickled under any name."""

    def wrapped(tensor, name="WeightWithDynamicFloat8CastTensor", module="torchao.float8.fsdp_utils", inner=None):
        def dispatch(cls, function, _types, arguments, settings=None):
            raise NotImplementedError(function)

        kind = type(name, (torch.Tensor,), {"__module__": module, "__torch_dispatch__": classmethod(dispatch)})
        for own in (module.partition(".")[0], module):
            monkeypatch.setitem(sys.modules, own, types.SimpleNamespace(**{name: kind}))
        result = torch.Tensor._make_wrapper_subclass(kind, tensor.shape, dtype=tensor.dtype)
        result._tensor, result._precomputed_scale = tensor if inner is None else inner, torch.tensor(9.0)
        return result

    return wrapped


def test_the_weight_inside_is_averaged(wrap):
    states = [{"fc.weight": torch.randn(4, 3), "fc.bias": torch.randn(4)} for _ in range(2)]
    for step, state in enumerate(states, 1):
        save(f"run/step_{step}.pt", state | {"fc.weight": wrap(state["fc.weight"])})
    assert_close(averaged("run"), weighted(states, [0.5, 0.5]))


@pytest.mark.parametrize(
    "other", [{"name": "Float8Tensor"}, {"module": "elsewhere.utils"}, {"inner": torch.ones(4, 3, dtype=torch.int8)}]
)
def test_other_subclasses_are_refused(other, wrap):
    assert "fc.weight" in refusal(
        save("a.pt", {"fc.weight": wrap(torch.ones(4, 3), **other), "fc.bias": torch.ones(4)})
    )


@pytest.mark.frameworks
@pytest.mark.parametrize("recipe", ["all-gather", "experts"])
@pytest.mark.parametrize("container", ["torch", "dcp"])
def test_torchao(recipe, container):
    pytest.importorskip("torchao")
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.prototype.moe_training.config import Float8TrainingOpConfig
    from torchao.prototype.moe_training.tensor import Float8TrainingWeightWrapperTensor

    states = []
    for step in (1, 2):
        model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Linear(32, 16))
        states.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
        if recipe == "all-gather":
            config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
            state = convert_to_float8_training(model, config=config).state_dict()
        else:
            state = {n: Float8TrainingWeightWrapperTensor(t, Float8TrainingOpConfig()) for n, t in states[-1].items()}
        assert type(state["0.weight"]) is not torch.Tensor
        if container == "torch":
            save(f"run/step_{step}.pt", {"model": state})
        else:
            dcp.save({"model": state}, checkpoint_id=f"run/step_{step}", no_dist=True)
    assert_close(averaged("run"), weighted(states, [0.5, 0.5]))
