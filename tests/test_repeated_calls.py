"""Calls on a loaded run prepare once, and give what a first call from the files would."""

import copy
import dataclasses
import gc
import math
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_same_bits, averaged, save
from torch import nn

import emacli
from emacli.inputs import series
from emacli.pipeline import live

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def net():
    return nn.Sequential(nn.Linear(8, 9), nn.BatchNorm1d(9), nn.Linear(9, 70)).to(DEVICE)


def on_host(state):
    state = state.state_dict() if isinstance(state, nn.Module) else state
    return {name: tensor.detach().cpu().clone() for name, tensor in state.items()}


@pytest.fixture
def run():
    state = on_host(net())
    for step in range(100, 700, 100):
        state = {name: t + 0.01 * torch.rand_like(t) if t.is_floating_point() else t + 1 for name, t in state.items()}
        save(f"run/step_{step}.pt", state)
    return emacli.load("run", device=DEVICE)


@pytest.fixture
def preparations(monkeypatch):
    made = []
    for owner, name in ((live, "_prepare"), (series.Series, "manifest")):

        def counted(*arguments, name=name, original=getattr(owner, name)):  # noqa: B008
            made.append(name)
            return original(*arguments)

        monkeypatch.setattr(owner, name, counted)
    return made


def test_other_coefficients_need_no_new_plan(run, kernel, preparations):
    model, read = net(), set()
    for option, values in {"sigma_rel": (0.25, 0.1, 0.02), "coefficients": ([1, 1, 0, 2, 0, 0], [0] * 5 + [1])}.items():
        expected = [averaged("run", **{option: value}) for value in values]
        preparations.clear()
        for value, weights in zip(values, expected, strict=True):
            report = emacli.average(run, model, **{option: value})
            read.add(tuple(input.read for input in report.inputs))
            assert_same_bits(on_host(model), weights)
        assert preparations == ["manifest", "_prepare"]
    assert len(read) >= 4


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_calls_gives_the_files_results_and_reports(run, seed):
    calls = [
        *({"decay": decay} for decay in (0.99, 0.999)),
        *({"sigma_rel": 0.1, **more} for more in ({}, {"last": 3}, {"buffers": "copy"}, {"copy": "0.*"})),
        *({"coefficients": own} for own in ([0, 0, 0, 0, -1, 2], [0, 0, -1, 2, 0, 0], [0, 0, 0, 0, 1, 1])),
        *({}, {"profile": "linear"}),
    ]
    model, fresh = net(), net()
    for index in torch.randint(len(calls), (25,), generator=torch.Generator().manual_seed(seed)).tolist():
        found, expected = emacli.average(run, model, **calls[index]), emacli.average("run", fresh, **calls[index])
        assert_same_bits(on_host(model), averaged("run", **calls[index]))
        assert (found.notes, found.warnings) == (expected.notes, expected.warnings)
        assert found.outputs[0].fit_error == expected.outputs[0].fit_error
        assert [i.distance or 0 for i in found.inputs] == pytest.approx(
            [i.distance or 0 for i in expected.inputs], rel=1e-4
        )
        changes = [[tensor.relative_change or 0 for tensor in own.outputs[0].tensors] for own in (found, expected)]
        assert changes[0] == pytest.approx(changes[1], rel=1e-3)


CHANGES = {
    "a new parameter": lambda model: setattr(model[0], "weight", nn.Parameter(torch.zeros_like(model[0].weight))),
    "new data": lambda model: setattr(model[0].weight, "data", torch.zeros_like(model[0].weight)),
    "a new layer": lambda model: model.__setitem__(2, nn.Linear(9, 70).to(DEVICE)),
    "another type": lambda model: model.bfloat16(),
    "other strides, in place": lambda model: model[0].weight.requires_grad_(False).as_strided_((9, 8), (1, 9)),
    "another device": lambda model: model.cpu(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_whose_tensors_were_replaced(run, kernel, change):
    emacli.average(run, model := net(), decay=0.99)
    old = model[0].weight.detach()
    before = old.clone()
    CHANGES[change](model)
    emacli.average(run, model, decay=0.999)
    assert_same_bits(on_host(model), averaged("run", decay=0.999, dtype=str(model[0].weight.dtype)))
    assert old.data_ptr() == model[0].weight.data_ptr() or old.equal(before)


def test_a_model_that_no_longer_fits_is_refused(run, kernel):
    emacli.average(run, model := net())
    model[0].weight.data = model[0].weight.data.view(8, 9)
    with pytest.raises(emacli.EmacliError, match=r"'0.weight' has shape \(8, 9\)"):
        emacli.average(run, model)
    emacli.average(run, model := net())
    model[1].bias = model[1].weight
    with pytest.raises(emacli.EmacliError, match="ties"):
        emacli.average(run, model)


def test_each_empty_dict_gets_tensors_of_its_own(run, kernel):
    emacli.average(run, first := {}, decay=0.99)
    emacli.average(run, second := {}, decay=0.999)
    assert_same_bits(on_host(first), averaged("run", decay=0.99))
    assert_same_bits(on_host(second), averaged("run", decay=0.999))


def test_threads_share_a_run(run):
    decays = [0.99, 0.995, 0.999, 0.9995]
    expected = [averaged("run", decay=decay) for decay in decays]

    def fill(shift):
        model = net()
        for index in range(shift, shift + 12):
            emacli.average(run, model, decay=decays[index % 4])
            assert_same_bits(on_host(model), expected[index % 4])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, range(4)))


def test_tune_prepares_once_for_all_candidates(run, preparations):
    def distance(model):
        return (model[0].weight.detach().cpu() - wanted).norm().item()

    wanted = averaged("run", sigma_rel=0.15)["0.weight"]
    preparations.clear()
    result = emacli.tune(run, "best.pt", distance, model=net(), sigma_rel=[0.02, 0.1, 0.15, 0.2, 0.25], minimize=True)
    assert (result.best.value, result.best.score) == (0.15, 0)
    assert preparations.count("_prepare") == 2  # the other is for the newest checkpoint alone


def test_what_is_kept_holds_no_model_and_a_report_holds_no_run(kernel):
    states = [net().state_dict() for _ in range(3)]
    run, model = emacli.load(states, device=DEVICE), net()
    report = emacli.average(run, model)
    weight = weakref.ref(model[0].weight.untyped_storage())
    del model
    assert weight() is None
    loaded, source = weakref.ref(run), weakref.ref(states[0]["0.weight"])
    del run, states
    gc.collect()
    assert loaded() is None and source() is None and len(report.outputs[0].tensors) == 9


def test_a_report_is_plain_data_however_it_is_read(run):
    def fresh():
        return dataclasses.replace(emacli.average(run, net(), decay=0.99, threads=1), seconds=0)

    expected = fresh().to_dict()
    assert expected["outputs"][0]["curves"]["steps"] and expected["outputs"][0]["fit_error"] > 0
    assert dataclasses.asdict(fresh()) == expected
    assert pickle.loads(pickle.dumps(fresh())).to_dict() == copy.deepcopy(fresh()).to_dict() == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_views_at_every_alignment_and_length(dtype, kernel):
    """Tensors lie side by side in one buffer, so a write past an end would show."""
    lengths = [1, 3, 7, 8, 9, 31, 256, 513, 1100]

    def views(shift):
        flat = torch.randn(shift + sum(lengths) + len(lengths), device=DEVICE).to(dtype)
        pieces = flat[shift:].split([length + 1 for length in lengths])
        return flat, {f"t{n}.weight": piece[:-1] for n, piece in enumerate(pieces)}

    for shifts in ((0, 0, 0, 0), (3, 3, 3, 3), (0, 1, 2, 5)):
        *states, (flat, target) = map(views, shifts)
        states, expected = [state for _, state in states], flat.clone()
        result = averaged([save(f"{n}.pt", on_host(state)) for n, state in enumerate(states)], profile="linear")
        for name, tensor in target.items():
            expected[tensor.storage_offset() :][: len(tensor)] = result[name]
        emacli.average(states, target, profile="linear")
        assert flat.equal(expected)


def test_the_distances_of_many_inputs(kernel):
    states = [{"a.w": torch.randn(40, device=DEVICE)} for _ in range(70)]
    report = emacli.average(states, {"a.w": torch.zeros(40, device=DEVICE)})
    expected = [(state["a.w"] - states[-1]["a.w"]).norm().item() for state in states]
    assert [input.distance for input in report.inputs] == pytest.approx(expected, rel=1e-4)


def test_nan_is_blamed_on_its_input_and_never_reaches_the_model(kernel):
    states = [{"a.w": torch.ones(600, device=DEVICE) * n} for n in range(3)]
    states[1]["a.w"][555] = math.nan
    with pytest.raises(emacli.EmacliError, match=r"inputs\[1\]: 'a.w' holds NaN"):
        emacli.average(states, states[2])
    assert states[2]["a.w"].isfinite().all()
    with pytest.raises(emacli.EmacliError, match="overflows float16"):
        emacli.average([{"a.w": states[2]["a.w"] * 1e6}], {"a.w": states[0]["a.w"].half()})


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_a_call_follows_the_callers_stream_and_leaves_its_memory_alone():
    states = [{"a.w": torch.zeros(1 << 24, device=DEVICE)} for _ in range(3)]
    target = {"a.w": torch.zeros(1 << 24, device=DEVICE)}
    emacli.average(states, target)
    torch.empty(1 << 28, device=DEVICE)
    reserved, allocated = torch.cuda.memory_reserved(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        states[0]["a.w"].fill_(3)
        emacli.average(states, target)
        assert (target["a.w"].min().item(), target["a.w"].max().item()) == (1, 1)
    assert torch.cuda.memory_reserved() >= reserved and torch.cuda.max_memory_allocated() < allocated + (1 << 20)


def test_a_recorders_previews_of_one_step_are_prepared_once(preparations):
    model = net()
    with emacli.Recorder(model, "snapshots", 20) as recorder:
        for step in range(1, 61):
            model[0].weight.data += 0.01 * torch.randn_like(model[0].weight)
            recorder.update(step)
            for sigma_rel in (0.1, 0.15, 0.2) if step in (40, 60) else ():
                with recorder.averaged(sigma_rel=sigma_rel):
                    assert_same_bits(on_host(model), averaged("snapshots", sigma_rel=sigma_rel))
    assert preparations.count("_prepare") == 2
