"""Real ranks, on 127.0.0.1."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ENVIRONMENT, level, save, series

import emacli
from emacli.engine.ranks import first_host

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
DYING = """
import os
from emacli.cli.main import main
from emacli.engine.worker import Worker
Worker.run = lambda *_: os._exit(9)
main()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def srun(*commands):
    """Start one rank per command, with Slurm's variables."""
    shared = ENVIRONMENT | LOOPBACK | {"MASTER_PORT": free_port(), "SLURM_NTASKS": str(len(commands))}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [
        subprocess.Popen([sys.executable, *command], env=shared | {"SLURM_PROCID": str(rank)}, **pipes)
        for rank, command in enumerate(commands)
    ]
    return [(*rank.communicate(timeout=120), rank.returncode) for rank in ranks]


@pytest.fixture
def run():
    torch.manual_seed(0)
    for step in (100, 200, 300):
        state = {
            "a.w": torch.randn(700, 901),
            "b.w": torch.randn(801, 600).t(),
            "c.w": torch.randn(9).half(),
            "n": torch.tensor(step),
        }
        save(f"run/step_{step}.pt", state)


def test_two_ranks_under_torchrun(run):
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    command = [
        "-m",
        "emacli",
        "average",
        "run",
        "--decay",
        "0.99",
        "--max-shard-size",
        "2MB",
        "--distributed",
        "-o",
        "merged",
    ]
    printed = subprocess.check_output(
        [sys.executable, *launch, *command], env=ENVIRONMENT | LOOPBACK, text=True, timeout=120
    )
    emacli.average("run", "alone", decay=0.99, max_shard_size="2MB")
    assert printed.count("Wrote") == 1 and sorted(os.listdir()) == ["alone", "merged", "run"]
    assert all(path.read_bytes() == Path("merged", path.name).read_bytes() for path in Path("alone").iterdir())


AVERAGE = ["average", "run", "--distributed", "-o", "out.pt"]
USUAL = ["-m", "emacli", *AVERAGE]


def test_three_ranks_under_slurm(run):
    assert [code for _, _, code in srun(USUAL, USUAL, USUAL)] == [0, 0, 0]
    emacli.average("run", "alone.pt")
    assert Path("out.pt").read_bytes() == Path("alone.pt").read_bytes()


@pytest.mark.parametrize(
    ("second", "said"),
    [
        (["-c", DYING, *AVERAGE], "another rank stopped"),
        ([*USUAL, "--last", "2"], "different plans"),
        ([*USUAL, "--last", "9"], "3 of 9"),
    ],
)
def test_nothing_is_published_unless_every_rank_succeeds(second, said, run):
    (_, error, code), _ = srun(USUAL, second)
    assert code == 1 and said in error and os.listdir() == ["run"]


def test_a_launchers_variables_are_ignored_without_the_flag(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert level(series([1, 3])) == 2


def test_slurm_node_lists():
    assert [first_host(nodes) for nodes in ("gpu[07-09,12],cpu3", "a,b", "r[1-2]n[3,4]")] == ["gpu07", "a", "r1n3"]
