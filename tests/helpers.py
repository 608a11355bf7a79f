import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import emacli

ROOT = Path(__file__).parent.parent
EMACLI = [sys.executable, "-m", "emacli"]


def save(path, state):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    (save_file if path.suffix.lower() == ".safetensors" else torch.save)(state, path)
    return str(path)


def load(path):
    path = Path(path)
    if path.is_dir():
        return {name: t for shard in sorted(path.glob("*.safetensors")) for name, t in load_file(shard).items()}
    return load_file(path) if path.suffix.lower() == ".safetensors" else torch.load(path, weights_only=True)


def load_dcp(folder):
    """Every entry under its flat name, by torch's own loader."""
    import torch.distributed.checkpoint as dcp

    described = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {
        n: torch.empty(d.size, dtype=d.properties.dtype) if hasattr(d, "size") else None for n, d in described.items()
    }
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def save_dcp(folder, state, **settings):
    import torch.distributed.checkpoint as dcp

    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, **settings), no_dist=True)
    return str(folder)


def below(prefix, state):
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def full(value, shape=(2,), dtype=torch.float32):
    return torch.full(shape, value, dtype=dtype)


def weights(value):
    return {"layer.weight": full(value, (2, 3)), "layer.bias": full(value)}


def series(values, name="run/step_{}.pt", steps=None):
    """One checkpoint of constant weights per value, at steps 100, 200, ... unless given."""
    steps = steps or range(100, 100 * len(values) + 1, 100)
    return [save(name.format(step), weights(value)) for step, value in zip(steps, values, strict=True)]


def averaged(inputs, output="out.safetensors", **options):
    emacli.average(inputs, output, force=True, **options)
    return {name: tensor.clone() if torch.is_tensor(tensor) else tensor for name, tensor in load(output).items()}


def extracted(path, output="out.safetensors", **options):
    emacli.extract_ema(path, output, force=True, **options)
    return {name: tensor.clone() for name, tensor in load(output).items()}


def level(inputs, **options):
    """The one value in the average of constant weights."""
    return averaged(inputs, **options)["layer.bias"][0].item()


def planned(inputs, **options):
    return emacli.average(inputs, "out.safetensors", dry_run=True, **options)


def refusal(inputs, output="out.safetensors", command=None, **options):
    """The message of a refusal, which must leave the folder as it was."""
    before = set(Path().rglob("*"))
    with pytest.raises(emacli.EmacliError) as error:
        (command or emacli.average)(inputs, output, **options)
    assert set(Path().rglob("*")) == before
    assert "\n" not in str(error.value)
    return error.value.with_flags


def raw_bytes(tensor):
    return tensor.resolve_conj().resolve_neg().contiguous().flatten().clone().view(torch.uint8).numpy().tobytes()


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert tensor.numel() == 0 or raw_bytes(found[name]) == raw_bytes(tensor), name


def weighted(states, coefficients):
    return {name: sum(c * s[name].double() for c, s in zip(coefficients, states, strict=True)) for name in states[0]}


def assert_close(found, expected):
    """Within one rounding of a float64 reference."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        if found[name].is_floating_point() and tensor.numel():
            info, reference = torch.finfo(found[name].dtype), tensor.double()
            noise = (1e-14 if info.bits == 64 else 1e-6) * reference.nan_to_num(0, 0, 0).abs().max().item()
            atol = noise + info.smallest_normal * info.eps
            torch.testing.assert_close(found[name].double(), reference, rtol=info.eps, atol=atol, msg=name)
        else:
            torch.testing.assert_close(found[name], tensor.to(found[name].dtype), msg=name)


def spawn(*arguments, **settings):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*EMACLI, *map(str, arguments)], **pipes | settings)


def python(code, *arguments, **settings):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **settings)
