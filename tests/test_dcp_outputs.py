"""Distributed checkpoints out: the weights alone, and bundles. torch's own loader judges them."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from helpers import (
    assert_close,
    assert_same_bits,
    averaged,
    below,
    load,
    load_dcp,
    python,
    refusal,
    save,
    save_dcp,
    weighted,
    weights,
)
from sharded_saves import assert_sound_zips, cut
from test_cluster import srun
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import emacli

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
THIRDS = [1 / 3] * 3


def network():
    return {
        "a.weight": torch.randn(9, 7),
        "a.conv": torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        "a.turned": torch.randn(5, 6).t(),
        "a.half": torch.randn(11).bfloat16(),
        "a.scalar": torch.randn(()),
        "a.empty": torch.randn(0, 2),
    }


def resharded_run(**settings):
    """Each save is cut in another way."""
    states = [network() for _ in range(3)]
    cuts = [([4], []), ([], [2, 5]), ([3, 6], [4])]
    for step, (state, edges) in enumerate(zip(states, cuts, strict=True), 1):
        model = state | {"a.weight": cut(state["a.weight"], *edges), "a.half": cut(state["a.half"], [step])}
        if settings:
            model = {name: tensor.contiguous() for name, tensor in state.items()}
        moments = {"a.weight": {"exp_avg": torch.full((9, 7), float(step))}}
        save_dcp(f"run/step-{step}", {"app": {"model": model, "optim": moments}, "step": step}, **settings)
    return weighted(states, THIRDS)


def load_serialized(folder):
    """torch writes this serialization, but has no reader for it."""
    info = next(own for index, own in dcp.FileSystemReader(folder).read_metadata().storage_data.items() if index.offset)
    return safetensors.torch.load(Path(folder, info.relative_path).read_bytes()[info.offset :])


@pytest.mark.parametrize("settings", [{}, {"serialization_format": SerializationFormat.SAFETENSORS}])
def test_a_bundle_changes_only_the_weights_chunks(settings, kernel, small_chunks):
    small_chunks(slab=64)
    expected = resharded_run(**settings)
    report = emacli.average("run", "bundle", bundle=True)
    assert Path("bundle/.metadata").read_bytes() == Path("run/step-3/.metadata").read_bytes()
    assert sorted(tensor.name for tensor in report.outputs[0].tensors) == sorted(set(expected) - {"a.empty"})
    assert_same_bits(averaged("bundle"), averaged("run"))
    bundle = (load_serialized if settings else load_dcp)("bundle")
    assert_close(below("app.model.", bundle), expected)
    assert bundle["app.optim.a.weight.exp_avg"].eq(3).all()
    if not settings:
        assert bundle["step"] == 3
        assert_sound_zips("bundle")


def test_a_bundle_takes_the_ema_slot():
    for step in (1, 3):
        save_dcp(f"run/step-{step}", {"model": weights(step), "ema": weights(0)})
    emacli.average("run", "bundle", bundle=True)
    bundle = load_dcp("bundle")
    assert_close(below("ema.", bundle), weights(2))
    assert_close(below("model.", bundle), weights(3))


@pytest.mark.parametrize("options", [{}, {"format": "dcp"}, {"bundle": True}])
@pytest.mark.parametrize("name", ["merged", "ema"])
def test_an_output_inside_a_save_is_no_part_of_it(name, options):
    for step in (1, 3):
        save_dcp(f"run/step-{step}", {"model": weights(step)})
    for _ in range(2):
        assert not emacli.average("run", f"run/step-3/{name}", force=True, **options).warnings
    assert_close(averaged("run"), weights(2))
    emacli.average("run", "bundle", bundle=True)
    assert_close(below("model.", load_dcp("bundle")), weights(2))
    assert not Path("bundle", name).exists()


def test_an_export_among_the_ranks_files_gets_the_average_too():
    for step in (1, 3):
        save_dcp(f"run/step-{step}", {"model": weights(step)})
    save("run/step-3/model.safetensors", weights(3))
    emacli.average("run", "bundle", bundle=True)
    assert_close(below("model.", load_dcp("bundle")), weights(2))
    assert_close(load("bundle"), weights(2))


@pytest.mark.parametrize("inner", ["", "model_and_optim"])
def test_an_export_never_takes_the_average_in_place_of_the_shards(inner):
    for step in (1, 3):
        save_dcp(f"run/step-{step}/{inner}", {"model": weights(step)})
    save("run/step-3/hf/model.safetensors", weights(3))
    assert "Move that export" in refusal("run", "bundle", bundle=True)
    save("run/step-1/hf/model.safetensors", weights(1))
    emacli.average("run", "bundle", bundle=True)
    assert_close(below("model.", load_dcp(f"bundle/{inner}")), weights(2))
    assert_close(load("bundle/hf"), weights(2))
    emacli.average("run", "merged", format="dcp", source=f"{inner or 'model'}.model")
    assert_close(load_dcp("merged"), {f"model.{name}": tensor for name, tensor in weights(2).items()})


def test_compressed_chunks_are_refused_but_give_their_weights():
    expected = resharded_run(_extensions=[ZStandard()])
    assert "compressed" in refusal("run", "bundle", bundle=True)
    emacli.average("run", "merged", format="dcp")
    assert_close(below("app.model.", load_dcp("merged")), expected)


def test_ranks_that_saved_on_their_own_are_refused():
    save_dcp("step-1", {"model": weights(1)})
    for rank in (0, 1):
        Path(f"step-1/__{rank}.metadata").write_bytes(Path("step-1/.metadata").read_bytes())
    Path("step-1/.metadata").unlink()
    assert "without collectives" in refusal("step-1", "bundle", bundle=True)


def trainer_run():
    """The model file lacks the tied head, and has less precision than FSDP's copy."""
    states = [{"embed.weight": (tied := torch.randn(5, 3)), "head.weight": tied} for _ in range(3)]
    for step, state in enumerate(states, 1):
        save(f"run/checkpoint-{step}/model.safetensors", {"embed.weight": state["embed.weight"].bfloat16()})
        Path(f"run/checkpoint-{step}/trainer_state.json").write_text(json.dumps({"global_step": step}))
        save_dcp(
            f"run/checkpoint-{step}/pytorch_model_fsdp_0", {"model": {n: cut(t, [2], []) for n, t in state.items()}}
        )
    return weighted(states, THIRDS)


def test_fsdps_copy_gets_the_average_under_all_its_names():
    expected = trainer_run()
    emacli.average("run", "bundle", bundle=True)
    copy = below("model.", load_dcp("bundle/pytorch_model_fsdp_0"))
    assert_close(copy, expected)
    assert_same_bits(load("bundle"), {"embed.weight": copy["embed.weight"].bfloat16()})


def test_a_name_that_only_the_newest_copy_has_is_refused():
    trainer_run()
    Path("run/checkpoint-1/pytorch_model_fsdp_0").rename("elsewhere")
    assert "pytorch_model_fsdp_0/head.weight" in refusal("run", "bundle", bundle=True)


@pytest.mark.parametrize("most", [20, 100, 1 << 20])
def test_the_weights_alone_under_their_own_keys(most, monkeypatch, small_chunks):
    monkeypatch.setattr("emacli.plan.dcp.CHUNK_BYTES", most)
    small_chunks(slab=64)
    expected = resharded_run()
    emacli.average("run", "merged", format="dcp", max_shard_size=4000)
    assert_close(load_dcp("merged"), {f"app.model.{name}": tensor for name, tensor in expected.items()})
    assert_sound_zips("merged")
    described = dcp.FileSystemReader("merged").read_metadata().state_dict_metadata
    assert max(chunk.sizes.numel() for chunk in described["app.model.a.weight"].chunks) * 4 <= most
    assert all(file.stat().st_size <= 4000 for file in Path("merged").glob("*.distcp"))
    dcp_to_torch_save("merged", "whole.pt")
    assert_same_bits(load("whole.pt")["app"]["model"], averaged("run"))
    assert_same_bits(averaged("merged"), averaged("run"))
    assert emacli.inspect("merged").checkpoint.recipe["options"] == {"format": "dcp"}


def test_wrappers_ties_extra_state_and_other_networks_come_along():
    for step in (1, 3):
        model = {"_orig_mod.a.weight": (tied := torch.full((2, 2), float(step))), "_orig_mod.b.weight": tied}
        model |= {"_orig_mod.a._extra_state": {"seen": step}, "_orig_mod.a.count": torch.tensor(step)}
        save(f"run/step_{step}.pt", {"model": model, "critic": weights(10 * step), "step": step})
    emacli.average("run", "merged", format="dcp", dtype="bf16")
    merged = load_dcp("merged")
    assert merged.pop("model._orig_mod.a._extra_state.seen") == 3
    expected = {f"model._orig_mod.{name}.weight": torch.full((2, 2), 2.0) for name in "ab"}
    expected = {
        name: t.bfloat16() for name, t in (expected | {f"critic.{n}": t for n, t in weights(20).items()}).items()
    }
    assert_same_bits(merged, expected | {"model._orig_mod.a.count": torch.tensor(3)})
    emacli.average("merged", "again", bundle=True, coefficients=[2], source="model")
    assert load_dcp("again")["model._orig_mod.b.weight"].eq(4).all()
    assert_sound_zips("again")


@pytest.mark.parametrize("write", [save_dcp, lambda path, state: save(f"{path}.pt", state)])
def test_extra_state_is_flattened_as_torch_looks_for_it(write):
    def state(step, prefix="module.layer."):
        extra = {"seen": step, "sizes": [step, 2], "history": [{"amax": torch.full((2,), float(step))}]}
        return {f"{prefix}weight": torch.ones(2), f"{prefix}_extra_state": extra}

    for step in (1, 3):
        write(f"run/step-{step}", {"model": state(step), "critic": state(step + 1, "head.")})
    assert not emacli.average("run", "merged", format="dcp").warnings
    dcp.load(found := {"model": state(0), "critic": state(0, "head.")}, checkpoint_id="merged", no_dist=True)
    torch.testing.assert_close(found, {"model": state(3), "critic": state(4, "head.")})
    emacli.average("run", "layer", format="dcp", module="layer")
    dcp.load(found := state(0, ""), checkpoint_id="layer", no_dist=True)
    torch.testing.assert_close(found, state(3, ""))


@pytest.mark.parametrize("options", [{"format": "dcp"}, {"bundle": True}])
def test_shards_that_were_saved_over_an_output_step_aside(options):
    resharded_run()
    emacli.average("run", "merged", **options)
    expected = averaged("merged")
    save_dcp("merged", {"model": weights(9)})
    assert len(emacli.average("run", "merged", force=True, **options).warnings) == 2
    assert_same_bits(averaged("merged"), expected)
    assert {path.name for path in Path("merged").glob("*.kept")} == {".metadata.kept", "__0_0.distcp.kept"}


def test_sweeps_extraction_and_watching():
    for step in (1, 2, 3):
        save_dcp(f"run/step-{step}", {"model": weights(step), "ema": weights(step - 0.5)})
    emacli.average("run", "ema-{}", format="dcp", decay="0.5,0.9")
    for decay in (0.5, 0.9):
        assert_same_bits(below("model.", load_dcp(f"ema-{decay}")), averaged("run", decay=decay))
    emacli.extract_ema("run/step-3", "extracted", format="dcp")
    assert_same_bits(below("model.", load_dcp("extracted")), weights(2.5))
    for options, key in (({"format": "dcp"}, "model."), ({"bundle": True}, "ema.")):
        emacli.watch("run", "live", decay=0.5, once=True, **options)
        assert_close(below(key, load_dcp("live")), averaged("run", decay=0.5))


@pytest.mark.parametrize("options", [{"format": "dcp"}, {"bundle": True}])
def test_two_ranks_write_the_same_bytes(options):
    resharded_run()
    command = ["-c", f"import emacli; emacli.average('run', 'shared', distributed=True, **{options})"]
    assert [code for _, _, code in srun(command, command)] == [0, 0]
    emacli.average("run", "alone", **options)
    assert all(path.read_bytes() == Path("shared", path.name).read_bytes() for path in Path("alone").iterdir())


def test_the_format_needs_a_folder_of_its_own():
    path = save("a.pt", weights(1))
    assert "folder" in refusal(path, "merged.pt", format="dcp")
    assert "Drop one" in refusal(path, "merged", format="dcp", bundle=True)
    assert "on disk" in refusal(path, {}, format="dcp")


WITHOUT_TORCH = """
import sys, emacli
emacli.average("run", "merged", format="dcp")
emacli.average("run", "bundle", bundle=True)
assert "torch" not in sys.modules
"""


def test_writing_imports_no_torch():
    resharded_run()
    done = python(WITHOUT_TORCH)
    assert done.returncode == 0, done.stderr
