"""The scripts that emacli is measured against: `python benchmarks/scripts.py TASK DEVICE OUTPUT COEFFICIENTS INPUT...`.

Each is the fastest plain torch that we know for its task. None checks its inputs or flushes its output.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def load(path):
    if path.suffix == ".safetensors":
        return load_file(path)
    if (path / ".metadata").exists():
        from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

        with tempfile.TemporaryDirectory(dir=path.parent.parent) as scratch:
            dcp_to_torch_save(path, Path(scratch, "whole.pt"))
            return load(Path(scratch, "whole.pt"))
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


def tuned_loop(paths, coefficients, device):
    """Map each input once, and add it to every output's float32 sum."""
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
    for total in sums:
        yield {name: tensor.to(weights[name].dtype).contiguous().cpu() for name, tensor in total.items()}


def main(task, device, output, coefficients, *inputs):
    paths = list(map(Path, inputs))
    if task == "inspect":
        print(list(torch.load(paths[0], mmap=True)))
    elif task == "extract-ema":
        save_file(torch.load(paths[0], mmap=True)["ema"], output)
    else:
        for index, weights in enumerate(tuned_loop(paths, json.loads(Path(coefficients).read_text()), device)):
            if task == "bundle":
                weights = torch.load(paths[-1], mmap=True) | {"ema": weights}
            (torch.save if output.endswith(".pt") else save_file)(weights, output.replace("{}", str(index)))


if __name__ == "__main__":
    main(*sys.argv[1:])
