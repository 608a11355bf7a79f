import io
import os
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import emacli
from emacli.base.spelling import as_flag, spelled
from emacli.cli.main import run

ROOT = Path(__file__).parent.parent
EMACLI = [sys.executable, "-m", "emacli"]
FLAG = re.compile(r"(?<![^\s(`])(--[a-z][a-z-]*|-o)(?![\w/=-]|\.\w)")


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
    """The message of a refusal as the command line spells it. The folder must stay as it was, and each answer run."""
    before, spelt = set(Path().rglob("*")), []

    def noted(name, value):
        spelt.append(as_flag(name, value))
        return spelt[-1]

    with pytest.raises(emacli.EmacliError) as error, spelled(noted):
        (command or emacli.average)(inputs, output, **options)
    message = rest = str(error.value)
    assert set(Path().rglob("*")) == before
    assert "\n" not in message
    for text in sorted(spelt, key=len, reverse=True):
        rest = rest.replace(text, "")
    assert not FLAG.search(rest), f"the API would show a flag that `option` did not spell: {message}"
    run_answers(error.value, command or emacli.average)
    return message


def run_answers(error, function=emacli.average):
    """Each answer must succeed, as a call and as a command."""
    for answer in error.answers:
        named = getattr(emacli, answer.command.split()[1].replace("-", "_")) if answer.command else function
        with folder_restored():
            is_left_over = isinstance(answer.output, str) and os.path.isfile(answer.output)
            if is_left_over and named is not emacli.watch and not answer.options.get("force"):
                os.unlink(answer.output)  # of an earlier call in the test. Replacing it is another question
            with folder_restored():
                named(answer.inputs, *([] if answer.output is None else [answer.output]), **answer.options)
            if answer.command:
                run_command(answer.command)


def run_offered(outcome):
    """Each command that ends a refusal on the command line must succeed. Gives them."""
    first, *lines = outcome.err[outcome.err.index("error: ") :].splitlines()
    assert outcome.code in (1, 2) and len(lines) <= 8, first
    assert all(line.startswith("# ") for line in lines[::2]) and all(line.startswith("emacli ") for line in lines[1::2])
    for command in lines[1::2]:
        run_command(command)
    return lines[1::2]


def shell_words(command):
    """As bash splits it, with its expansions, if there is anything in it for a shell to interpret."""
    if re.fullmatch(r"[\w ./,:=-]*", command) or os.name == "nt":
        return shlex.split(command)
    script = 'emacli() { printf "%s\\0" emacli "$@"; }\n' + command
    done = subprocess.run(["bash", "-c", script], capture_output=True, check=True, timeout=60)
    return [os.fsdecode(word) for word in done.stdout.split(b"\0")[:-1]]


def run_command(command):
    assert command.isprintable()
    said = io.StringIO()
    with folder_restored(), redirect_stdout(said), redirect_stderr(said), pytest.raises(SystemExit) as stop:
        run(shell_words(command)[1:])
    assert not stop.value.code, f"{command}\n{said.getvalue()}"


@contextmanager
def folder_restored():
    """Undoes what a command writes below the working folder. Hard links keep the replaced files, with their times."""
    before = sorted(Path().rglob("*"))
    with tempfile.TemporaryDirectory(dir="..") as kept:
        files = {path: Path(kept, str(n)) for n, path in enumerate(before) if path.is_file() and not path.is_symlink()}
        for path, link in files.items():
            os.link(path, link)
        try:
            yield
        finally:
            for path in sorted(set(Path().rglob("*")) - set(before), reverse=True):
                path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
            for path, link in files.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                link.replace(path)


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
