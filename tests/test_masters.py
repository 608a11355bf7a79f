"""A bundle puts the average into the float32 masters that training resumes from, or is refused."""

import io
import json
import pickle
import shutil
import tarfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    ROOT,
    assert_close,
    assert_same_bits,
    averaged,
    below,
    load,
    load_dcp,
    refusal,
    save,
    save_dcp,
    weighted,
)
from sharded_saves import assert_sound_zips, cut

import emacli

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
STEPS, THIRDS = (1, 2, 3), [1 / 3] * 3


def unpack(variant):
    """Returns the mean of the masters that the trainer's ranks held."""
    with tarfile.open(ROOT / "tests/data/ranks.tar.xz") as archive:
        archive.extractall(".", [m for m in archive if m.name.startswith(variant + "/")], filter="data")
    Path(variant, "run").rename("run")
    held = [[load(f"{variant}/held-{step}-{rank}.pt")["masters"] for step in STEPS] for rank in (0, 1)]
    return [weighted(states, THIRDS) for states in held]


class WithoutDeepSpeed(pickle.Unpickler):
    def find_class(self, module, name):
        is_foreign = module.startswith("deepspeed")
        return type(name, (), {"__init__": lambda *_: None}) if is_foreign else super().find_class(module, name)


def load_rank(path):
    assert zipfile.ZipFile(path).testzip() is None
    return torch.load(path, weights_only=False, pickle_module=SimpleNamespace(__name__="", Unpickler=WithoutDeepSpeed))


def flat_masters(folder):
    states = [load_rank(path)["optimizer_state_dict"] for path in sorted(Path(folder).glob("*_optim_states.pt"))]
    groups = (own.get("single_partition_of_fp32_groups") or own["fp32_flat_groups"] for own in states)
    return {f"{rank}.{n}": vector for rank, own in enumerate(groups) for n, vector in enumerate(own)}


def assert_rounded(module, masters):
    assert_same_bits({name: module[name] for name in masters}, {name: t.bfloat16() for name, t in masters.items()})


@pytest.mark.parametrize("variant", ["zero1-accumulate", "zero2", "zero3", "zero2-moe"])
def test_zero_partitions(variant, small_chunks):
    small_chunks(slab=64)
    expected = unpack(variant)[0]
    emacli.average("run", "bundle", bundle=True)
    assert_close(flat_masters("bundle"), weighted([flat_masters(f"run/global_step{n}") for n in STEPS], THIRDS))
    masters = {name: tensor for name, tensor in averaged("bundle").items() if name in expected}
    assert_close(masters, expected)
    if variant != "zero3":
        files = [load_rank(path) for path in Path("bundle").glob("*_model_states.pt")]
        assert_rounded({name: t for own in files for name, t in own.get("module", own).items()}, masters)


def test_each_ranks_experts_get_their_own_numbers():
    first, second = unpack("zero2-moe")
    renumbered = {
        name.replace("experts.0.", "experts.2.").replace("experts.1.", "experts.3."): t for name, t in second.items()
    }
    assert_close(averaged("run"), first | renumbered)
    Path("run/global_step3/layer_0_expert_2_mp_rank_00_model_states.pt").unlink()
    assert "MoE save of 4 experts, but 3" in refusal("run/global_step3", "other.pt")


def test_nvme_swap_files_are_refused():
    unpack("zero3")
    Path("run/global_step3/offloaded_tensors/rank0").mkdir(parents=True)
    assert "NVMe" in refusal("run", "bundle", bundle=True)


def test_autoep_is_refused_by_name():
    save(
        "global_step1/mp_rank_00_model_states.pt",
        {"module": {"a.b": torch.ones(2)}, "ds_autoep_layers": [{"ep_size": 2}]},
    )
    assert "AutoEP" in refusal("global_step1")


@pytest.mark.parametrize("variant", ["zero2-universal", "zero3-universal"])
def test_universal_checkpoints(variant):
    expected = unpack(variant)[0]
    assert_close({name: tensor for name, tensor in averaged("run").items() if name in expected}, expected)
    emacli.average("run", "bundle", bundle=True)
    saved = {name: load_rank(f"bundle/zero/{name}/fp32.pt") for name in expected}
    masters = {n: (t["param"] if isinstance(t, dict) else t).view(expected[n].shape) for n, t in saved.items()}
    assert_close(masters, expected)
    Path("run/global_step3_universal/zero/0.bias/fp32.pt").unlink()
    assert "universal checkpoint that lacks" in refusal("run/global_step3_universal", "other.pt")


def test_deepspeed_without_zero():
    def masters(folder):
        names = ["0.bias", "1.bias", "2.bias", "0.weight", "1.weight", "3.weight"]
        groups = load_rank(f"{folder}/mp_rank_00_model_states.pt")["optimizer"]["fp32_groups"]
        return dict(zip(names, (tensor for group in groups for tensor in group), strict=True))

    unpack("zero0")
    emacli.average("run", "bundle", bundle=True)
    assert_close(masters("bundle"), weighted([masters(f"run/global_step{step}") for step in STEPS], THIRDS))
    assert_rounded(load_rank("bundle/mp_rank_00_model_states.pt")["module"], masters("bundle"))


@pytest.mark.parametrize("variant", ["zero2", "zero3"])
def test_a_trainers_model_file_is_its_masters_rounded(variant):
    expected = unpack(variant)[0]
    for step in STEPS:
        model = load(f"{variant}/held-{step}-0.pt")["weights"] | {"gain": torch.ones(3)}
        save(f"hf/checkpoint-{step}/model.safetensors", model)
        Path(f"hf/checkpoint-{step}/trainer_state.json").write_text(json.dumps({"global_step": step}))
        shutil.copytree(f"run/global_step{step}", f"hf/checkpoint-{step}/global_step{step}")
    emacli.average("hf", "bundle", bundle=True)
    assert_close(
        flat_masters("bundle/global_step3"), weighted([flat_masters(f"run/global_step{n}") for n in STEPS], THIRDS)
    )
    assert_rounded(load("bundle"), {n: t for n, t in averaged("bundle/global_step3").items() if n in expected})

    def strip(step):
        for path in Path(f"hf/checkpoint-{step}").glob("*/*_optim_states.pt"):
            path.unlink()

    strip(1)
    emacli.average("hf", "from-stripped", bundle=True)
    torch.testing.assert_close(
        flat_masters("from-stripped/global_step3"), flat_masters("bundle/global_step3"), atol=0.002, rtol=0
    )
    strip(3)
    assert "hold the master weights, are missing" in refusal("hf", "refused", bundle=True)


@pytest.mark.parametrize(("variant", "role"), [("megatron", "fp32_param"), ("megatron-fully_reshardable", "param")])
def test_megatron_core(variant, role):
    unpack(variant)
    emacli.average("run", "bundle", bundle=True)
    saves, bundle = [load_dcp(f"run/iter_{step:07}") for step in STEPS], load_dcp("bundle")
    masters = below(f"optimizer.state.{role}.", bundle)
    assert_close(masters, weighted([below(f"optimizer.state.{role}.", own) for own in saves], THIRDS))
    assert_rounded(bundle, masters)
    assert_same_bits(below("optimizer.state.exp_avg", bundle), below("optimizer.state.exp_avg", saves[-1]))
    assert_sound_zips("bundle")


def test_megatrons_buckets():
    first, second = unpack("megatron-dp_reshardable")
    emacli.average("run", "bundle", bundle=True)
    bundle, newest = load_dcp("bundle"), load_dcp("run/iter_0000003")
    (bucket,) = (tensor for name, tensor in bundle.items() if name.endswith(".param"))
    unpadded = torch.cat([bucket[:8], bucket[64:160], bucket[192:204], bucket[256:]])
    held = torch.cat([*first.values(), *second.values()])  # in the optimizer's own order
    assert_close({"masters": unpadded.sort().values}, {"masters": held.sort().values})
    assert_same_bits({name: bundle[name] for name in averaged("run")}, averaged("run"))
    moments = [name for name in newest if "exp_avg" in name]
    assert_same_bits({name: bundle[name] for name in moments}, {name: newest[name] for name in moments})
    assert_sound_zips("bundle")


def test_megatrons_pickled_buckets_are_refused_but_the_model_can_be_had():
    unpack("megatron-dp_zero_gather_scatter")
    assert "master weights at optimizer.distributed" in refusal("run", "bundle", bundle=True)
    emacli.average("run", "merged", format="dcp")
    merged = load_dcp("merged")
    assert_same_bits({name: merged.pop(name) for name in averaged("run")}, averaged("run"))
    assert sorted(merged) == ["down._extra_state/shard_0_1", "up._extra_state/shard_0_1"]
    assert load("merged/common.pt")["iteration"] == 3 and Path("merged/metadata.json").exists()


def masters_of_a_run():
    return [{"a.weight": torch.randn(4, 6), "b.weight": torch.randn(4, 6), "b.bias": torch.randn(4)} for _ in STEPS]


def halves(state):
    return {name: tensor.bfloat16() for name, tensor in state.items()}


def test_a_module_of_megatrons_has_only_its_own_extra_state():
    unpack("megatron")
    emacli.average("run", "up", format="dcp", module="up")
    assert load_dcp("up").keys() == {"weight", "bias", "_extra_state/shard_0_1"}


def test_flattened_blocks_and_a_save_without_masters():
    def flattened(matrix):
        return matrix.view(4, 2, 3).permute(1, 0, 2).reshape(1, 2, 12)

    states = [{"a.weight": torch.randn(4, 6)} for _ in STEPS]
    states[0]["a.weight"] = states[0]["a.weight"].bfloat16()
    for step, state in enumerate(states, 1):
        masters = {
            "chained_0.optimizer.state.fp32_param.a.weight": cut(flattened(state["a.weight"]), [], [1], [2 * step])
        }
        save_dcp(f"run/iter_{step}", halves(state) | (masters if step > 1 else {}))
    emacli.average("run", "bundle", bundle=True)
    bundle, expected = load_dcp("bundle"), weighted(states, THIRDS)["a.weight"]
    assert_close(bundle, {"a.weight": expected, "chained_0.optimizer.state.fp32_param.a.weight": flattened(expected)})


def test_masters_by_position_in_the_optimizers_own_file():
    states = masters_of_a_run()
    for step, state in enumerate(states, 1):
        save(f"run/checkpoint-{step}/model.safetensors", halves(state))
        moments = {n: {"exp_avg": t * 0, "master_param": t} for n, t in enumerate(reversed(state.values()))}
        save(f"run/checkpoint-{step}/optimizer.pt", {"state": moments, "param_groups": [{"master_weights": True}]})
    emacli.average("run", "bundle", bundle=True)
    saved = load("bundle/optimizer.pt")["state"]
    masters = {name: saved[n]["master_param"] for n, name in enumerate(reversed(states[0]))}
    assert_close(masters, weighted(states, THIRDS))
    assert_rounded(load("bundle"), masters)


def test_an_unfamiliar_name_is_a_master_if_the_values_agree():
    states = masters_of_a_run()
    for step, state in enumerate(states, 1):
        own = {name: {"exp_avg": t * 0, "fp32_copy": t} for name, t in state.items()}
        save_dcp(f"run/step-{step}", {"model": halves(state), "optim": {"state": own}})
    emacli.average("run", "bundle", bundle=True)
    bundle = load_dcp("bundle")
    assert_close({name: bundle[f"optim.state.{name}.fp32_copy"] for name in states[0]}, weighted(states, THIRDS))


def test_masters_in_one_flat_buffer():
    flats = [torch.randn(28) for _ in STEPS]
    for step, flat in enumerate(flats, 1):
        half = flat.half()
        module = {"a.weight": half[:24].view(4, 6), "a.bias": half[24:]}
        save(f"run/{step}.pt", {"module": module, "optimizer": {"fp32_groups_flat": [flat]}})
    emacli.average("run", "bundle.pt", bundle=True)
    (flat,) = load("bundle.pt")["optimizer"]["fp32_groups_flat"]
    assert_close({"flat": flat}, {"flat": torch.stack(flats).double().mean(0)})
    assert load("bundle.pt")["module"]["a.bias"].equal(flat[24:].half())


@pytest.mark.parametrize(
    "optimizer",
    [
        {"fp32_from_fp16_params": [[torch.ones(3), torch.ones(3)]]},  # either could be either
        {"fp32_from_fp16_params": [[torch.full((3,), 5.0)]]},
        {
            "state": {"a.weight": {"master_param": torch.ones(3, dtype=torch.int16)}}
        },  # only the bits that bfloat16 lacks
    ],
)
def test_masters_that_match_no_weight_are_refused_unless_the_ema_takes_the_average(optimizer):
    model = halves({"a.weight": torch.ones(3), "b.weight": torch.ones(3)})
    assert "master weights at optimizer." in refusal(
        save("1.pt", {"model": model, "optimizer": optimizer}), "b.pt", bundle=True
    )
    emacli.average(
        save(
            "2.pt",
            {
                "model": model,
                "ema": halves(model | {"a.weight": torch.zeros(3)}) | {"b.weight": torch.zeros(3)},
                "optimizer": optimizer,
            },
        ),
        "b.pt",
        bundle=True,
    )
    assert load("b.pt")["ema"]["b.weight"].eq(1).all()


def test_layers_and_optimizers_may_have_a_masters_name():
    for step in (1, 3):
        model = {"main.0.weight": torch.full((3,), float(step)), "head.param": torch.full((3,), float(step))}
        state = {name: {"sum": torch.full((3,), 9.0)} for name in model}
        save_dcp(f"run/step-{step}", {"model": model, "optimizer": {"main": {"state": state}}, "master_weights": False})
    emacli.average("run", "bundle", bundle=True)
    bundle = load_dcp("bundle")
    assert bundle["model.head.param"].eq(2).all() and bundle["optimizer.main.state.head.param.sum"].eq(9).all()


@pytest.mark.parametrize(("mode", "is_zip"), [("w", True), ("w:gz", True), ("w", False)])
def test_a_nemo_archive_keeps_its_other_members(mode, is_zip):
    states = masters_of_a_run()
    for step, state in enumerate(states, 1):
        torch.save(state, weights := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
        members = {"./model_config.yaml": b"step: %d" % step, "./model_weights.ckpt": weights.getvalue()}
        with tarfile.open(f"step_{step}.nemo", mode) as archive:
            for name, data in (members | {f"./{'long' * 30}_tokenizer.model": b"pieces"}).items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    emacli.average("step_*.nemo", "bundle.nemo", bundle=True)
    with tarfile.open("bundle.nemo", "r:") as archive:
        config, weights, tokenizer = (archive.extractfile(member).read() for member in archive)
    assert (config, tokenizer) == (b"step: 3", b"pieces")
    assert_close(torch.load(io.BytesIO(weights)), weighted(states, THIRDS))
    assert emacli.inspect("bundle.nemo").checkpoint.recipe["options"]["bundle"]
    assert ".nemo" in refusal("step_3.nemo", "b.pt", bundle=True) and "--bundle" in refusal("step_3.nemo", "b.nemo")
