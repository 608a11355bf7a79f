"""Bad files and bad luck: a one-line cause, the earlier output intact, and no litter."""

import errno
import json
import os
import pickle
import random
import shutil
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import EMACLI, full, level, load, python, refusal, save, series, spawn, weights

import emacli
from emacli.engine import worker
from emacli.storage.staging import Stage

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and limits")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"hello, this is not a checkpoint", "not a checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"GGUF\3\0\0\0{", "GGUF"),
        (struct.pack("<Q", 1 << 31) + b"{}", "limit"),
        (struct.pack("<Q", 1 << 60) + b"{}", "limit"),
        (struct.pack("<Q", 200_001) + b'{"a":' + b"[" * 199_996, "invalid"),
        (b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".", "nested deeper"),
        (b"\x80\x02})" + b"\x85" * 500_000 + b"Ns.", "no model weights"),
        (b"\x80\x02}r\xff\xff\xff\x7f.", "no model weights"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 1 << 60), "cut short"),
        (b"\x80\x02X\xff\xff\xff\x7f", "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_not_checkpoints(content, cause):
    Path("bad.pt").write_bytes(content)
    message = refusal([save("good.pt", weights(1)), "bad.pt"])
    assert message.startswith("bad.pt: ") and cause in message


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [2], "data_offsets": [0, 800]},
        {"dtype": "F32", "shape": [2], "data_offsets": [-8, 0]},
        {"dtype": "F32", "shape": [1 << 50], "data_offsets": [0, 8]},
        {"dtype": "F32", "shape": [2.0], "data_offsets": [0, 8]},
        {"dtype": "F33", "shape": [2], "data_offsets": [0, 8]},
    ],
)
def test_a_header_that_does_not_fit_its_file(entry):
    header = json.dumps({"w": entry}).encode()
    Path("a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(8))
    assert refusal("a.safetensors").startswith("a.safetensors: its safetensors header is invalid")


def test_expansion_bombs_are_refused_or_harmless():
    shared = [weights(1)]
    module = torch.nn.Linear(1, 1)
    for _ in range(60):
        shared, module = [shared, shared], torch.nn.Sequential(module, module)
    assert level(save("lists.pt", {"model": weights(2), "log": shared})) == 2
    Path("modules.pt").write_bytes(pickle.dumps(module))
    assert "limit" in refusal("modules.pt", "x.pt")
    assert "limit" in refusal(save("wide.pt", {"w": torch.zeros(1).expand(1 << 30, 1 << 30)}), "x.pt")


@pytest.mark.parametrize("suffix", ["pt", "safetensors"])
def test_a_file_cut_in_half_is_named_before_any_output(suffix):
    paths = series([1, 2, 3], "step_{}." + suffix)
    os.truncate(paths[1], os.path.getsize(paths[1]) // 2)
    assert refusal(paths).startswith(paths[1] + ": cut short")


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.view(50, 60).t(), lambda t: t[100:2000], lambda t: t[::2]])
def test_a_flipped_bit_is_caught(view, small_chunks):
    small_chunks()
    paths = [save(f"{n}.pt", {"w": view(full(n, (3000,)))}) for n in (1, 2, 3)]
    data = bytearray(Path(paths[1]).read_bytes())
    data[data.index(struct.pack("<f", 2) * 100) + 4000] ^= 1
    Path(paths[1]).write_bytes(data)
    assert refusal(paths).startswith("2.pt: the data of ")
    assert "CRC" in refusal(paths[1], copy="*")


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors"])
def test_random_damage_is_refused_or_agrees_with_the_real_loader(kind):
    path = Path("a.safetensors" if kind == "safetensors" else "a.pt")
    state = {"a.w": torch.arange(6.0).view(2, 3), "b.n": torch.tensor([7])}
    save(path, state) if kind != "legacy" else torch.save(state, path, _use_new_zipfile_serialization=False)
    clean, rng, compared = path.read_bytes(), random.Random(0), 0
    for _ in range(300):
        data = bytearray(clean)
        data[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(data)
        try:
            emacli.average(path, "out.pt", force=True, keep_prefix=True)
        except emacli.EmacliError:
            continue
        try:
            expected = state if kind == "zip" else load(path)  # a zip's CRCs cover everything that matters
        except Exception:
            continue
        result = load("out.pt")
        assert result.keys() == expected.keys() and all(result[name].equal(expected[name]) for name in result)
        compared += 1
    assert compared > 10


@pytest.mark.parametrize("accident", ["replaced", "rewritten", "cut short", "deleted", "disk full"])
def test_accidents_during_a_run(accident, monkeypatch):
    paths = series([1, 3], "step_{}.safetensors")
    Path("out.pt").write_text("earlier")
    run = worker.Worker.run

    def unlucky(*arguments):
        if accident == "disk full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if accident == "cut short":
            os.truncate(paths[0], 20)
            return run(*arguments)
        if accident == "rewritten":
            run(*arguments)
            Path(paths[0]).write_bytes(Path(paths[1]).read_bytes())
            return os.utime(paths[0], (1, 1))
        os.replace(save("new.safetensors", weights(9)), paths[0])
        run(*arguments)

    if accident == "deleted":  # once a file is open, deleting it does no harm
        monkeypatch.setattr(shutil, "disk_usage", lambda _: os.unlink(paths[0]) or shutil._ntuple_diskusage(0, 0, 0))
    monkeypatch.setattr(worker.Worker, "run", unlucky)
    with pytest.raises(
        emacli.EmacliError, match="out.pt.*No space" if accident == "disk full" else "step_100.*changed"
    ):
        emacli.average(paths, "out.pt", force=True)
    assert Path("out.pt").read_text() == "earlier" and not list(Path().glob(".*"))


def test_disk_space_is_checked_first(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**9, 0, 900))
    assert "not enough disk space" in refusal(series([1, 2]), "new/folder/{}.safetensors", decay="0.99,0.995,0.999")


def test_an_unwritable_place():
    Path("file").touch()
    assert "cannot write" in refusal(series([1]), "file/out.pt")


def test_two_runs_aimed_at_one_output():
    paths = series([1])
    with Stage(Path("out.pt")):
        assert "another emacli" in refusal(paths, "out.pt", force=True)


def test_a_folder_swap_that_was_cut_short_is_undone():
    emacli.average(series([1]), "merged")
    Path(".merged.emacli-stage").mkdir()
    Path("merged").rename(".merged.emacli-stage/old")
    with pytest.raises(emacli.EmacliError, match="force=True"):
        emacli.average("run", "merged")
    assert load("merged")["layer.bias"][0] == 1


SLOW = """
import pathlib, time
from emacli.cli.main import main
from emacli.engine.worker import Worker
run = Worker.run
Worker.run = lambda *arguments: (run(*arguments), pathlib.Path("../busy").touch(), time.sleep(1))
main()
"""


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_signals(name):
    paths, number = series([1, 3]), getattr(signal, name)
    Path("out.pt").write_text("earlier")
    command = [sys.executable, "-c", SLOW, "average", *paths, "-o", "out.pt", "--force"]
    heed = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed)
    while not Path("../busy").exists() and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(number)
    assert "Traceback" not in process.communicate()[1] and Path("out.pt").read_text() == "earlier"
    assert process.returncode == (-number if name == "SIGKILL" else 128 + number)
    if name == "SIGKILL":
        assert level(paths, output="out.pt") == 2
    assert sorted(os.listdir()) == ["out.pt", "run"]


@posix_only
@pytest.mark.parametrize("how", ["pipe", "closed"])
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_stdout(how, flags):
    reader, writer = os.pipe()
    os.close(reader)
    closing = (lambda: os.close(1)) if how == "closed" else None
    process = spawn("average", *series([1, 3]), "-o", "out.pt", *flags, stdout=writer, preexec_fn=closing)
    os.close(writer)
    assert process.communicate()[1] == "" and process.returncode == 0 and load("out.pt")["layer.bias"][0] == 2


@posix_only
def test_thousands_of_inputs_with_few_open_files():
    series(range(2001), "run/step_{}.safetensors")
    limited = ["sh", "-c", 'ulimit -n 256; exec "$@"', "sh", *EMACLI, "average", "run", "-o", "out.pt"]
    assert len(subprocess.check_output(limited, text=True).splitlines()) < 30
    assert load("out.pt")["layer.bias"][0] == pytest.approx(1000)


PEAK = """
import emacli, re, sys
emacli.average(sys.argv[1], "out.pt", force=True, threads=2)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat():
    def peak(folder, count, size):
        for n in range(count):
            optimizer = {"state": {0: {"m": torch.zeros(size // 4)}}, "param_groups": []}
            save(f"{folder}/{n}.pt", {"model": {"w": full(n, (size,))}, "optimizer": optimizer})
        return int(python(PEAK, folder).stdout) / 1000

    few = peak("few", 10, 1 << 20)
    assert peak("many", 50, 1 << 20) < few + 20
    assert peak("large", 2, 50 << 20) < few + 40 < 300
