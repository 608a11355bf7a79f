"""Writers, judged by torch, safetensors and zipfile."""

import json
import os
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import assert_same_bits, averaged, full, load, refusal, save, series, weights
from safetensors import safe_open
from safetensors.torch import save_file

import emacli


def test_a_torch_file_passes_every_loader():
    state = weights(1) | {"empty": torch.zeros(0, 2), "ünï": torch.tensor(5)}
    emacli.average(save("a.pt", state), "OUT.CKPT")
    assert zipfile.ZipFile("OUT.CKPT").testzip() is None
    assert_same_bits(torch.load("OUT.CKPT", weights_only=True, mmap=True), state)


def test_metadata_and_recipe():
    carried = {"ss_sd_model_hash": "base", "sshs_model_hash": "own", "modelspec.hash_sha256": "own", "title": "t"}
    Path("deep").mkdir()
    for n in (1, 2):
        save_file(weights(n), f"deep/step_{n}.safetensors", carried if n == 2 else None)
    emacli.average(Path("deep").resolve(), "out.safetensors", decay=0.5)
    metadata = safe_open("out.safetensors", "pt").metadata()
    recipe = json.loads(metadata.pop("emacli"))
    assert metadata == {"format": "pt", "ss_sd_model_hash": "base", "title": "t"}
    assert [(input["name"], input["step"]) for input in recipe["inputs"]] == [
        (f"step_{n}.safetensors", n) for n in (1, 2)
    ]
    assert [input["coefficient"] for input in recipe["inputs"]] == pytest.approx([1 / 3, 2 / 3])
    assert recipe == emacli.inspect("out.safetensors").checkpoint.recipe


@pytest.mark.parametrize("suffix", ["pt", "safetensors"])
def test_the_same_command_gives_the_same_bytes(suffix, cli):
    paths = series([1, 2])
    emacli.average(paths, f"a.{suffix}", decay=0.99, copy=["*.bias"], start_step=10)
    cli(
        "average",
        Path("run").resolve(),
        "--decay",
        "0.99",
        "--copy",
        "*.bias",
        "--start-step",
        "10",
        "-o",
        f"b.{suffix}",
    )
    assert Path(f"a.{suffix}").read_bytes() == Path(f"b.{suffix}").read_bytes()


def test_replacing_needs_force():
    paths = series([1, 2])
    Path("out.pt").write_text("earlier")
    assert "--force" in refusal(paths, "out.pt")
    assert "force=True" in emacli.average(paths, "out.pt", dry_run=True).warnings[0]
    assert Path("out.pt").read_text() == "earlier"
    assert averaged(paths, "out.pt")["layer.bias"][0] == 1.5


@pytest.mark.parametrize("link", [os.symlink, os.link, None])
def test_an_input_is_never_replaced(link):
    paths = series([1, 2, 3])
    if link:
        link(Path(paths[0]).resolve(), "other.pt")
    assert "never replaced" in refusal("run", "other.pt" if link else "run/../run/step_100.pt", force=True, last=1)


def trainer_run():
    for step in (1, 3):
        folder = Path(f"run/checkpoint-{step}")
        save(folder / "pytorch_model.bin", {f"w{i}": full(step, (100,), torch.bfloat16) for i in range(5)})
        for name in ("optimizer.pt", "rng_state_0.pth", "training_args.bin", "scheduler.pt"):
            save(folder / name, {})
        (folder / "config.json").write_text(
            json.dumps(
                {
                    "dtype": "bfloat16",
                    "text_config": {"torch_dtype": "bfloat16"},
                    "auto_map": {"AutoModel": "modeling_opt.Opt"},
                }
            )
        )
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
        for name in ("generation_config.json", "tokenizer.model", "modeling_opt.py"):
            (folder / name).write_text(f"{name} {step}")


def listed(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def test_a_model_folder():
    trainer_run()
    assert averaged("run", "merged-v1.5", dtype="fp32", max_shard_size="1kB")["w4"].equal(full(2, (100,)))
    beside = ["config.json", "emacli.json", "generation_config.json", "modeling_opt.py", "tokenizer.model"]
    shards = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    assert listed("merged-v1.5") == sorted([*beside, *shards, "model.safetensors.index.json"])
    index = json.loads(Path("merged-v1.5/model.safetensors.index.json").read_text())
    assert index == {"metadata": {"total_size": 2000}, "weight_map": {f"w{i}": shards[i // 2] for i in range(5)}}
    assert Path("merged-v1.5/config.json").read_text().count("float32") == 2
    assert Path("merged-v1.5/modeling_opt.py").read_text() == "modeling_opt.py 3"

    Path("merged-v1.5/NOTES.md").write_text("mine")
    averaged("run", "merged-v1.5")
    assert listed("merged-v1.5") == sorted([*beside, "model.safetensors", "NOTES.md"])


def test_force_never_deletes_other_folders():
    trainer_run()
    save("mine/model.safetensors", weights(1))
    assert "did not write" in refusal("run", "mine", force=True)
    assert "holds the input" in refusal("run", "run", force=True)
    emacli.average("run", "merged")
    assert "never replaced" in refusal("merged", "merged", force=True)


def training_state(n):
    torch.manual_seed(n)
    flat = torch.randn(100)
    model = {"conv.w": torch.randn(4, 3, 2, 2), "fc.w": torch.randn(5, 6), "n": torch.tensor(n)}
    ema = {
        "conv.w": flat[:48].view(4, 2, 2, 3).permute(0, 3, 1, 2),
        "fc.w": flat[50:80].view(6, 5).t(),
        "n": torch.tensor(0),
    }
    return {"model": model, "ema": ema, "optimizer": {"state": {0: {"m": flat[90:]}}, "param_groups": []}, "step": n}


@pytest.mark.parametrize("zipped", [True, False])
def test_a_bundle_changes_only_the_ema(zipped, small_chunks):
    small_chunks(scratch=256, slab=128)
    for n in (1, 2):
        torch.save(training_state(n), f"{n}.pt", _use_new_zipfile_serialization=zipped)
    emacli.average(["1.pt", "2.pt"], "bundle.pt", bundle=True)
    bundle, newest = torch.load("bundle.pt", mmap=zipped), training_state(2)
    assert_same_bits(bundle["ema"], averaged(["1.pt", "2.pt"]))
    assert_same_bits(bundle["model"], newest["model"])
    assert bundle["optimizer"]["state"][0]["m"].equal(newest["optimizer"]["state"][0]["m"]) and bundle["step"] == 2
    assert not zipped or zipfile.ZipFile("bundle.pt").testzip() is None
    assert [input.path for input in emacli.average("*.pt", "x.pt").inputs] == ["1.pt", "2.pt"]
    assert "torch suffix" in refusal("2.pt", "y.safetensors", bundle=True)


def test_a_bundle_of_a_folder_without_a_slot_replaces_the_weights():
    trainer_run()
    emacli.average("run", "resumable", bundle=True)
    assert listed("resumable") == sorted([*listed("run/checkpoint-3"), "emacli.json"])
    assert load("resumable/pytorch_model.bin")["w0"][0] == 2


@pytest.mark.huge
def test_above_4_gib():
    size = (1 << 31) + 1000
    for n in (1, 3):
        save(f"{n}.pt", {"huge": full(n, (size,), torch.float16), "after": full(n)})
    emacli.average(["1.pt", "3.pt"], "out.pt")
    result = torch.load("out.pt", mmap=True, weights_only=True)
    assert result["huge"].min() == result["huge"].max() == result["after"][0] == 2
    assert zipfile.ZipFile("out.pt").testzip() is None
    emacli.average("out.pt", "out.safetensors")
    assert load("out.safetensors")["huge"][-1] == 2
