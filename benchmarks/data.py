"""Makes the benchmarks' checkpoints: `python benchmarks/data.py NAME FOLDER`."""

import json
import sys
import tarfile
import zipfile
from pathlib import Path

import torch
from safetensors.torch import save_file


def transformer(width, layers, vocabulary=50257):
    """GPT-2's shapes: 124M values at width 768 and 12 layers, 354M at 1024 and 24."""
    shapes = {"wte.weight": (vocabulary, width), "wpe.weight": (1024, width)}
    for layer in range(layers):
        for name, rows, columns in (("qkv", 3, 1), ("proj", 1, 1), ("up", 4, 1), ("down", 1, 4)):
            shapes[f"h.{layer}.{name}.weight"] = (rows * width, columns * width)
            shapes[f"h.{layer}.{name}.bias"] = (rows * width,)
        shapes |= {f"h.{layer}.ln{n}.{part}": (width,) for n in (1, 2) for part in ("weight", "bias")}
    return shapes


SMALL, MEDIUM = transformer(768, 12), transformer(1024, 24)
LORA = {
    f"lora_unet_block_{block}.lora_{side}.weight": shape
    for block in range(600)
    for side, shape in (("down", (16, 1280)), ("up", (1280, 16)))
}
TINY = {f"blocks.{i // 10}.part{i % 10}.weight": (16, 16) for i in range(30_000)}
CONVOLUTIONS = {f"stage.{i}.weight": (512, 512, 3, 3) if i % 2 else (256, 256, 3, 3) for i in range(60)}


def run(shapes, count, dtype=torch.float32):
    """Steps and weights of a drifting model. One block of noise is reused, which is quick and reads no faster."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(1 << 22, generator=generator, device="cpu").to(torch.get_default_device())

    def tensor(index, shape, step):
        size = torch.Size(shape).numel()
        block = noise[(index * 61) % 1000 :][:size] * 0.02
        block = (block + block.roll(step) * 0.1).to(dtype(index) if callable(dtype) else dtype)
        return block.repeat(-(-size // len(block)))[:size].clone().view(shape)

    for step in range(1000, 1000 * count + 1, 1000):
        yield step, {name: tensor(index, shape, step) for index, (name, shape) in enumerate(shapes.items())}


def moments(tensor):
    return {"exp_avg": tensor * 0.1, "exp_avg_sq": tensor * tensor}


def as_torch(folder, steps, change=lambda tensor: tensor, **settings):
    for step, weights in steps:
        state = {"model": {name: change(tensor) for name, tensor in weights.items()}, "step": step}
        torch.save(state, folder / f"step_{step}.pt", **settings)


def as_safetensors(folder, steps):
    for step, weights in steps:
        save_file(weights, folder / f"step_{step}.safetensors")


def as_shards(folder, steps):
    for step, weights in steps:
        save = folder / f"checkpoint-{step}"
        save.mkdir()
        count = 3 + step // 1000 % 3  # the boundaries differ from one checkpoint to the next
        files = {
            name: f"model-{1 + i * count // len(weights):05}-of-{count:05}.safetensors"
            for i, name in enumerate(weights)
        }
        for file in set(files.values()):
            save_file({name: weights[name] for name in weights if files[name] == file}, save / file)
        (save / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _save_rank(rank, folder, dimension, has_moments):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    torch.distributed.init_process_group("gloo", f"file://{folder}/.rendezvous", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for step, weights in run(SMALL, 4):
        model = {
            n: distribute_tensor(t, mesh, [Shard(min(dimension, t.ndim - 1))], src_data_rank=None)
            for n, t in weights.items()
        }
        state = {"model": model, "step": step}
        if has_moments:
            state["optimizer"] = {"state": {name: moments(tensor) for name, tensor in model.items()}}
        dcp.save(state, checkpoint_id=folder / f"step_{step}")
    torch.distributed.destroy_process_group()


def as_dcp(folder, dimension, has_moments=False):
    torch.multiprocessing.spawn(_save_rank, (folder.resolve(), dimension, has_moments), nprocs=2)


def as_zero(folder, steps, has_moments=False):
    """ZeRO stage 2 on two ranks."""
    for step, weights in steps:
        save = folder / f"global_step{step}"
        save.mkdir()
        model = {"module": {n: t.bfloat16() for n, t in weights.items()}, "global_steps": step}
        torch.save(
            model | {"param_shapes": [{n: t.shape for n, t in weights.items()}]}, save / "mp_rank_00_model_states.pt"
        )
        for rank, part in enumerate(torch.cat([tensor.flatten() for tensor in weights.values()]).chunk(2)):
            state = {"zero_stage": 2, "partition_count": [2], "single_partition_of_fp32_groups": [part.clone()]}
            if has_moments:
                state["base_optimizer_state"] = {"state": {0: moments(part)}, "param_groups": []}
            torch.save({"optimizer_state_dict": state}, save / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")


def as_nemo(folder, steps):
    for step, weights in steps:
        torch.save(weights, folder / "inner")
        with tarfile.open(folder / f"step_{step}.nemo", "w") as archive:
            archive.add(folder / "inner", "./model_weights.ckpt")
    (folder / "inner").unlink()


def as_deflated(folder, steps):
    for step, weights in steps:
        torch.save({"model": weights}, folder / "inner")
        with (
            zipfile.ZipFile(folder / "inner") as stored,
            zipfile.ZipFile(folder / f"step_{step}.pt", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed,
        ):
            for name in stored.namelist():
                packed.writestr(name, stored.read(name))
    (folder / "inner").unlink()


def as_training_state(folder, steps):
    for step, weights in steps:
        adam = dict(enumerate(map(moments, weights.values())))
        ema = {name: tensor * 0.99 for name, tensor in weights.items()}
        state = {"model": weights, "ema": ema, "optimizer": {"state": adam, "param_groups": []}, "step": step}
        torch.save(state, folder / f"step_{step}.pt")


MIXED = (torch.bfloat16, torch.float32, torch.float16)
DATASETS = {
    "fp32": lambda folder: as_torch(folder, run(SMALL, 8)),
    "bf16": lambda folder: as_safetensors(folder, run(MEDIUM, 8, torch.bfloat16)),
    "large": lambda folder: as_safetensors(folder, run(transformer(1280, 36), 8, torch.bfloat16)),
    "lora": lambda folder: as_safetensors(folder, run(LORA, 16, torch.float16)),
    "shards": lambda folder: as_shards(folder, run(MEDIUM, 8, torch.bfloat16)),
    "dcp-rows": lambda folder: as_dcp(folder, 0),
    "dcp-columns": lambda folder: as_dcp(folder, 1),
    "dcp-adam": lambda folder: as_dcp(folder, 0, has_moments=True),
    "zero-adam": lambda folder: as_zero(folder, run(SMALL, 4), has_moments=True),
    "zero": lambda folder: as_zero(folder, run(SMALL, 4)),
    "nemo": lambda folder: as_nemo(folder, run(SMALL, 4)),
    "legacy": lambda folder: as_torch(folder, run(SMALL, 4), _use_new_zipfile_serialization=False),
    "deflated": lambda folder: as_deflated(folder, run(transformer(384, 6, 8000), 4)),
    "snapshots": lambda folder: as_safetensors(folder, run(transformer(768, 8, 8000), 32, torch.float16)),
    "tiny": lambda folder: as_safetensors(folder, run(TINY, 8)),
    "tiny-pt": lambda folder: as_torch(folder, run(TINY, 8)),
    "huge": lambda folder: as_safetensors(folder, run({"embedding.weight": (250_000, 1024)}, 4)),
    "many": lambda folder: as_torch(folder, run(transformer(128, 4, 2000), 500)),
    "mixed": lambda folder: as_safetensors(folder, run(SMALL, 8, lambda index: MIXED[index % 3])),
    "channels-last": lambda folder: as_torch(
        folder, run(CONVOLUTIONS, 8), lambda tensor: tensor.contiguous(memory_format=torch.channels_last)
    ),
    "transposed": lambda folder: as_torch(folder, run(SMALL, 8), lambda tensor: tensor.t().contiguous().t()),
    "training-state": lambda folder: as_training_state(folder, run(SMALL, 4)),
    "small": lambda folder: as_torch(folder, run(transformer(32, 2, 100), 4)),
    "long": lambda folder: as_torch(folder, run(dict(list(TINY.items())[:5000]), 100)),
}

if __name__ == "__main__":
    DATASETS[sys.argv[1]](Path(sys.argv[2]))
