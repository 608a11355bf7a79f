import json
import os
from dataclasses import dataclass, replace

import pytest
import torch
from helpers import ROOT
from servers import local_endpoints

from emacli.cli.main import run
from emacli.engine import devices, stretch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session", autouse=True)
def environment(request):
    """Child processes inherit it. They import this checkout, and like the tests reach only 127.0.0.1."""
    downloads = any(test.get_closest_marker("frameworks") for test in request.session.items)
    with pytest.MonkeyPatch.context() as patch, local_endpoints(allow_downloads=downloads):
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        yield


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


@pytest.fixture
def use_triton(monkeypatch):
    """Switches to the Triton kernel: on a GPU if there is one, else in its interpreter."""

    def switch():
        pytest.importorskip("triton")
        device = "cuda:0" if torch.cuda.is_available() else "cpu:0"
        monkeypatch.setattr(devices, "choose_device", lambda *_: device)

    return switch


@pytest.fixture(params=["cpu", "triton"])
def kernel(request, use_triton):
    if request.param == "triton":
        use_triton()


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes tiny tensors span many stretches, slabs, blocks and threads."""

    def use(scratch=1024, slab=1024, threads=3):
        def shrunk(choose):
            def machine(*arguments):
                usual = choose(*arguments)
                own = scratch if usual.device == "cpu" else 8 * scratch  # the interpreter is slow
                return replace(usual, threads=threads, sizes=replace(usual.sizes, scratch=own, slab=slab))

            return machine

        monkeypatch.setattr(stretch, "SMALLEST_SLABS", slab)
        monkeypatch.setattr(stretch, "FIRST_BYTES", slab)
        monkeypatch.setattr(stretch, "MOST_BYTES", 4 * slab)
        for name in ("cpu_machine", "gpu_machine"):
            monkeypatch.setattr(devices, name, shrunk(getattr(devices, name)))

    return use
