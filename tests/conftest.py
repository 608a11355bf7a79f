import json
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch

from emacli.cli.main import run
from emacli.engine import devices, tasks


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            run(list(map(str, arguments)))
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return call


@pytest.fixture(params=["cpu", "torch", "cuda"])
def kernel(request, monkeypatch):
    """Runs a test on the CPU kernel, on the torch kernel with CPU tensors, and on a GPU if there is one."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    device = {"cpu": "cpu", "torch": "cpu:0", "cuda": "cuda:0"}[request.param]
    monkeypatch.setattr(devices, "choose_device", lambda *_: device)
    return request.param


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes tiny tensors span many blocks, slabs and threads."""

    def use(block=256, slab=1024, threads=3):
        def shrunk(choose):
            def machine(*arguments):
                usual = choose(*arguments)
                sizes = replace(usual.sizes, block=block, slab=slab, rows=2)
                kernel = partial(usual.kernel.func, sizes, *usual.kernel.args[1:])
                return replace(usual, threads=threads, sizes=sizes, kernel=kernel)

            return machine

        monkeypatch.setattr(tasks, "SMALLEST_SLABS", slab)
        for name in ("cpu_machine", "torch_machine"):
            monkeypatch.setattr(devices, name, shrunk(getattr(devices, name)))

    return use
