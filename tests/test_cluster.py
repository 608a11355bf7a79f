"""Real ranks, on 127.0.0.1 and in network namespaces of the tests' own."""

import json
import os
import platform
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import cluster_job
import numpy as np
import pytest
import torch
from helpers import ENVIRONMENT, level, refusal, save, series

import emacli
from emacli.base.threads import in_background
from emacli.engine import links
from emacli.engine.meeting import Launch, find_launch, first_host
from emacli.plan.lora.arithmetic import truncated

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


def together(commands, environments):
    """Start one rank per command, with Slurm's variables."""
    shared = ENVIRONMENT | {"SLURM_NTASKS": str(len(commands))}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        ranks = []
        for rank, (command, own) in enumerate(zip(commands, environments, strict=True)):
            ranks.append(subprocess.Popen(command, env=shared | own | {"SLURM_PROCID": str(rank)}, **pipes))
            stack.callback(ranks[-1].kill)
        return [(*rank.communicate(timeout=120), rank.returncode) for rank in ranks]


def srun(*commands, last=None):
    """`last` has more variables for the last rank."""
    local = LOOPBACK | {"MASTER_PORT": free_port()}
    environments = [local] * (len(commands) - 1) + [local | (last or {})]
    return together([[sys.executable, *command] for command in commands], environments)


def torchrun(*command):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    return subprocess.check_output(
        [sys.executable, *launch, f"--master-port={free_port()}", *command],
        env=ENVIRONMENT | LOOPBACK,
        text=True,
        timeout=120,
    )


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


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
    options = ["--decay", "0.99", "--max-shard-size", "2MB", "--distributed", "-o", "merged"]
    printed = torchrun("-m", "emacli", "average", "run", *options)
    emacli.average("run", "alone", decay=0.99, max_shard_size="2MB")
    assert printed.count("Wrote") == 1 and sorted(os.listdir()) == ["alone", "merged", "run"]
    assert contents("merged") == contents("alone")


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


@pytest.fixture
def alone():
    """The inputs of `cluster_job`, and what one process makes of them."""
    raw = ema = torch.zeros(300)
    for step in range(1, 1201):
        raw = raw + torch.randn(300)
        ema = ema.lerp(raw, 0.02)
        if step % 40 == 0:
            model, average = ({"fc.weight": own, "bn.running_mean": own / 2} for own in (raw, ema))
            save(f"run/step_{step}.pt", {"model": model, "ema": average, "step": step})
    for name in "ab":
        shapes = {"A": (8, 64), "B": (48, 8)}
        state = {f"base_model.model.{m}.lora_{f}.weight": torch.randn(shapes[f]) for m in "qkv" for f in "AB"}
        save(f"{name}/adapter_model.safetensors", {key: own.double() for key, own in state.items()})
        config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": list("qkv")}
        Path(name, "adapter_config.json").write_text(json.dumps(config))
    for output in cluster_job.CALLS:
        cluster_job.average(output, "alone")
    return contents("alone")


def older_cpu():
    """Variables under which NumPy and its BLAS compute as they would there."""
    features = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    kernels = {"OPENBLAS_CORETYPE": "Nehalem"} if platform.machine() == "x86_64" else {}
    return {"NPY_DISABLE_CPU_FEATURES": " ".join(features)} | kernels


def test_ranks_with_different_cpus_give_the_first_ones_bytes_call_after_call(alone):
    job = [cluster_job.__file__, "gloo"]
    for _, error, code in srun(job, job, last=older_cpu()):
        assert code == 0, error
    assert contents("shared") == alone and not Path("refused").exists()


@pytest.mark.parametrize("seed", range(5))
def test_a_truncations_signs_do_not_depend_on_lapacks_path(seed):
    """Ranks that fill a sharded model each take their own rows of their own factors."""
    rng = np.random.default_rng(seed)
    up, down, order = rng.normal(size=(40, 12)), rng.normal(size=(12, 30)), rng.permutation(12)
    assert truncated(up[:, order], down[order], 5)[0] == pytest.approx(truncated(up, down, 5)[0])


def test_a_job_under_torchrun_whose_group_is_for_gpus_only(alone):
    torchrun(cluster_job.__file__, "cuda:gloo")
    assert contents("shared") == alone and not Path("refused").exists()


@pytest.fixture
def nodes(tmp_path):
    """Commands that run on `node0` and `node1`. Each resolves its own name to loopback, as Debian sets it up."""
    if sys.platform != "linux" or os.geteuid() or not shutil.which("ip") or not shutil.which("unshare"):
        pytest.skip("needs root, ip and unshare")
    spaces, commands = [f"emacli-{os.getpid()}-{number}" for number in range(2)], []

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True, capture_output=True)

    with ExitStack() as stack:
        try:
            for space in spaces:
                ip(f"netns add {space}")
                stack.callback(ip, f"netns delete {space}")
            ip(f"-n {spaces[0]} link add wire type veth peer name wire netns {spaces[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"no network namespaces here: {error.stderr.decode()}")
        for own, space in enumerate(spaces):
            for words in (f"address add 192.0.2.{own + 1}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {space} {words}")
            hosts = tmp_path / f"hosts{own}"
            hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 node{own}\n192.0.2.{2 - own} node{1 - own}\n")
            script = f'mount --bind "$0" /etc/hosts && hostname node{own} && exec "$@"'
            commands.append(["ip", "netns", "exec", space, "unshare", "--mount", "--uts", "sh", "-c", script, hosts])
        yield commands


def test_two_nodes_whose_names_resolve_to_loopback(run, nodes):
    step = {"SLURM_JOB_ID": "4711", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "node[0-1]"}
    for _, error, code in together([[*node, sys.executable, *USUAL] for node in nodes], [step, step]):
        assert code == 0, error
    emacli.average("run", "alone.pt")
    assert Path("out.pt").read_bytes() == Path("alone.pt").read_bytes()


BATCH = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_NODELIST": "localhost"}


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({}, "needs a launcher"),
        (BATCH, "Put srun before"),
        (BATCH | {"SLURM_STEP_ID": "4294967290", "SLURM_STEP_NODELIST": "localhost"}, "Put srun before"),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8"}, "needs a launcher"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "set MASTER_ADDR"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "has no rank 2"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, "RANK is 'one'"),
    ],
)
def test_a_bad_launch_is_an_error_at_once(variables, said, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert said in refusal(series([1, 3]), distributed=True)


def test_a_job_of_one_task_needs_no_srun(monkeypatch):
    for name, value in (BATCH | {"SLURM_NTASKS": "1"}).items():
        monkeypatch.setenv(name, value)
    assert find_launch() == Launch(0, 1, "localhost", 20007)
    assert level(series([1, 3]), distributed=True) == 2


@pytest.mark.parametrize(("rank", "said"), [(0, "did not come: 1, 2"), (1, "the first rank did not come")])
def test_absent_ranks_are_named(rank, said, monkeypatch):
    for name, value in (LOOPBACK | {"MASTER_PORT": free_port(), "RANK": str(rank), "WORLD_SIZE": "3"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(links, "PATIENCE_SECONDS", 0.1 if rank else 1)
    assert said in refusal(series([1, 3]), distributed=True)


def test_the_first_rank_admits_only_those_with_its_secret():
    with closing(links.Leader()) as leader:
        admitted = in_background(leader.admit, 2)
        other_job, follower = (links.Follower(socket.create_connection(("127.0.0.1", leader.port))) for _ in "ab")
        with closing(other_job), pytest.raises(ConnectionError):
            other_job.greet(bytes(links.SECRET_BYTES), 1)
        with closing(follower):
            follower.greet(leader.secret, 1)
            admitted.result(30)
            gathered = in_background(leader.gather, "first")
            assert follower.gather(large := "x" * 10**7) == gathered.result(30) == ["first", large]
