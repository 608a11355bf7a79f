"""The scripts that emacli is measured against: `python benchmarks/scripts.py TASK DEVICE OUTPUT COEFFICIENTS INPUT...`.

Each is the fastest plain torch that we know for its task. None checks its inputs or flushes its output.
"""

import json
import mmap
import shutil
import sys
import tarfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def load(path):
    if path.suffix == ".safetensors":
        return load_file(path)
    if (path / ".metadata").exists():
        return {name.removeprefix("model."): tensor for name, tensor in load_dcp(path, "model.").items()}
    if (path / "mp_rank_00_model_states.pt").exists():
        shapes = torch.load(path / "mp_rank_00_model_states.pt", mmap=True)["param_shapes"][0]
        ranks = [torch.load(file, mmap=True)["optimizer_state_dict"] for file in sorted(path.glob("*optim_states.pt"))]
        flat = torch.cat([rank["single_partition_of_fp32_groups"][0] for rank in ranks])
        parts = flat.split([shape.numel() for shape in shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
    if path.is_dir():
        return {name: t for shard in sorted(path.glob("*.safetensors")) for name, t in load_file(shard).items()}
    if path.suffix == ".nemo":
        with tarfile.open(path) as archive:
            return torch.load(archive.extractfile("./model_weights.ckpt"))
    with path.open("rb") as file:
        head = file.read(10)
    return torch.load(path, mmap=head.startswith(b"PK") and head[8] == 0)["model"]  # only stored zips can be mapped


def load_dcp(path, prefix="", but=None):
    """Only the entries that are needed, straight into their tensors."""
    import torch.distributed.checkpoint as dcp

    state = {
        name: torch.empty(own.size, dtype=own.properties.dtype) if hasattr(own, "size") else None
        for name, own in dcp.FileSystemReader(path).read_metadata().state_dict_metadata.items()
        if name.startswith(prefix) and not (but and name.startswith(but))
    }
    dcp.load(state, checkpoint_id=path, no_dist=True)
    return state


def save_dcp(weights, rest, output):
    import torch.distributed.checkpoint as dcp

    writer = dcp.FileSystemWriter(output, sync_files=False, thread_count=torch.get_num_threads())
    dcp.save({"model": weights} | rest, storage_writer=writer, no_dist=True)


def save_zero(weights, newest, output):
    """Copy the files, and fill the mapped tensors in place, which leaves the zips' CRCs false."""
    shutil.copytree(newest, output)
    flat = torch.cat([tensor.flatten() for tensor in weights.values()])
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        for name, tensor in torch.load(output / "mp_rank_00_model_states.pt", mmap=True)["module"].items():
            tensor.copy_(weights[name])
        for file, part in zip(sorted(output.glob("*optim_states.pt")), flat.chunk(2), strict=True):
            torch.load(file, mmap=True)["optimizer_state_dict"]["single_partition_of_fp32_groups"][0].copy_(part)


def written(path):
    """The tensors by which two outputs are compared."""
    if (path / ".metadata").exists():
        return {name: own for name, own in load_dcp(path).items() if torch.is_tensor(own)}
    if path.is_dir():
        halves = torch.load(path / "mp_rank_00_model_states.pt", mmap=True)["module"]
        return load(path) | {f"module.{name}": tensor for name, tensor in halves.items()}
    saved = torch.load(path, mmap=True) if path.suffix == ".pt" else load_file(path)
    return saved.get("ema", saved)


def float32_sums(paths, coefficients, device):
    """Map each input once, and add it to every output's sum. Also returns the last input."""
    sums = [{} for _ in coefficients]
    for index, path in enumerate(paths):
        weights = load(path)
        for name, tensor in weights.items():
            tensor = tensor.to(device)
            for total, row in zip(sums, coefficients, strict=True):
                if index:
                    total[name].add_(tensor, alpha=row[index])
                else:
                    total[name] = tensor.to(torch.float32, copy=True).mul_(row[0])
    return sums, weights


def tuned_loop(paths, coefficients, device):
    sums, weights = float32_sums(paths, coefficients, device)
    for total in sums:
        yield {name: tensor.to(weights[name].dtype).contiguous().cpu() for name, tensor in total.items()}


def save(task, weights, newest, output):
    if task in ("dcp", "dcp-bundle"):
        save_dcp(weights, load_dcp(newest, but="model.") if task == "dcp-bundle" else {}, output)
    elif task == "zero-bundle":
        save_zero(weights, newest, output)
    elif task == "bundle":
        torch.save(torch.load(newest, mmap=True) | {"ema": weights}, output)
    else:
        (torch.save if output.suffix == ".pt" else save_file)(weights, output)


def main(task, device, output, coefficients, *inputs):
    paths = list(map(Path, inputs))
    if task == "inspect":
        print(list(torch.load(paths[0], mmap=True)))
    elif task == "extract-ema":
        save_file(torch.load(paths[0], mmap=True)["ema"], output)
    else:
        for index, weights in enumerate(tuned_loop(paths, json.loads(Path(coefficients).read_text()), device)):
            save(task, weights, paths[-1], Path(output.replace("{}", str(index))))


if __name__ == "__main__":
    main(*sys.argv[1:])
