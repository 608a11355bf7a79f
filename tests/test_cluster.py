"""Real ranks, on 127.0.0.1 and in network namespaces of the tests' own."""

import ctypes
import io
import json
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import cluster_job
import numpy as np
import pytest
import torch
from helpers import level, refusal, save, series

import emacli
from emacli.engine import rendezvous
from emacli.engine.arithmetic import Tally
from emacli.engine.launcher import Launch, find_launch, first_host
from emacli.engine.messages import decode, encode
from emacli.plan.lora.arithmetic import Loss, truncated

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
DYING = """
import os
from emacli.cli.main import main
from emacli.engine.worker import Worker
Worker.run = lambda *_: os._exit(9)
main()
"""


@pytest.fixture(autouse=True)
def private_network():
    """torch's store listens on every interface, so where that is allowed, a test has loopback and nothing else."""
    if sys.platform != "linux" or not shutil.which("ip"):
        yield
        return
    libc, network = ctypes.CDLL(None), 0x40000000  # CLONE_NEWNET
    with open("/proc/thread-self/ns/net") as usual:
        is_private = libc.unshare(network) == 0
        try:
            if is_private:
                subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert not is_private or libc.setns(usual.fileno(), network) == 0


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@contextmanager
def started(commands, environments):
    """Start one rank per command, with Slurm's variables."""
    shared = os.environ | {"SLURM_NTASKS": str(len(commands))}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        ranks = []
        for rank, (command, own) in enumerate(zip(commands, environments, strict=True)):
            ranks.append(subprocess.Popen(command, env=shared | own | {"SLURM_PROCID": str(rank)}, **pipes))
            stack.callback(stop, ranks[-1])
        yield ranks


def stop(process):
    """SIGTERM first, so that torchrun takes its workers along."""
    process.terminate()
    try:
        process.wait(40)
    finally:
        process.kill()


def together(commands, environments):
    with started(commands, environments) as ranks:
        return [(*rank.communicate(timeout=120), rank.returncode) for rank in ranks]


def srun(*commands, last=None):
    """`last` has more variables for the last rank."""
    local = LOOPBACK | {"MASTER_PORT": free_port()}
    environments = [local] * (len(commands) - 1) + [local | (last or {})]
    return together([[sys.executable, *command] for command in commands], environments)


def torchrun(*command):
    return subprocess.check_output(
        [*TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", *command],
        env=os.environ | LOOPBACK,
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
    outcomes = srun(*[[*USUAL, "--json"]] * 3)
    assert [code for _, _, code in outcomes] == [0, 0, 0]
    assert json.loads("".join(printed for printed, _, _ in outcomes))["command"] == "average"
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


def appears(path):
    deadline = time.monotonic() + 120
    while not Path(path).exists():
        assert time.monotonic() < deadline, f"no {path}"
        time.sleep(0.05)


# The first rank waits in an exchange that the second never joins, until it is interrupted. Both then live on.
STALLED = """
import os, signal, time
from pathlib import Path
from emacli import EmacliError
from emacli.engine.ranks import joined
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with joined(True) as team:
        team.exchange(None)
        Path(f"joined{team.rank}").touch()
        while team.rank and not Path("left0").exists():
            time.sleep(0.05)
        team.exchange(None)
except (KeyboardInterrupt, EmacliError) as error:
    print(repr(error), flush=True)
    Path(f"left{team.rank}").touch()
    while not Path("left1").exists():
        time.sleep(0.05)
"""


def test_ctrl_c_ends_an_exchange_and_the_others_notice_though_the_process_lives_on():
    with started([[sys.executable, "-c", STALLED]] * 2, [LOOPBACK | {"MASTER_PORT": free_port()}] * 2) as ranks:
        appears("joined0")
        time.sleep(0.5)
        ranks[0].send_signal(signal.SIGINT)
        first, second = (rank.communicate(timeout=20)[0] for rank in ranks)
    assert "KeyboardInterrupt" in first and "another rank stopped" in second
    assert [rank.returncode for rank in ranks] == [0, 0]


@pytest.fixture
def store():
    """A store as torchrun serves it, and the variables that lead there."""
    served, port = rendezvous.serve_store("127.0.0.1")
    return served, LOOPBACK | {"MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}


def test_ranks_that_were_stopped_while_waiting_do_not_mislead_the_next_attempt(run, store):
    served, variables = store

    def until_it_has_written(stack, rank):
        keys = served.num_keys()
        (process,) = stack.enter_context(
            started([[sys.executable, *USUAL]], [variables | {"RANK": str(rank), "WORLD_SIZE": "3"}])
        )
        while served.num_keys() == keys:
            assert process.poll() is None, process.communicate()
            time.sleep(0.05)
        return process

    with ExitStack() as stack:
        for waiting in [until_it_has_written(stack, rank) for rank in (0, 1)]:
            waiting.terminate()
            assert waiting.wait(20) == 128 + signal.SIGTERM
        # The last rank now finds a call that lacks only its own reply.
        last = until_it_has_written(stack, 2)
        others = together([[sys.executable, *USUAL]] * 2, [variables | {"SLURM_NTASKS": "3"}] * 2)
        assert [code for _, _, code in others] == [0, 0] and last.wait(20) == 0, others
    emacli.average("run", "alone.pt")
    assert Path("out.pt").read_bytes() == Path("alone.pt").read_bytes()


IMPATIENT = """
from emacli.cli.main import main
from emacli.engine import rendezvous
rendezvous.CONNECT_TIMEOUT /= 20
main()
"""
DYING_AS_THEY_MEET = "import os; from emacli.engine import rendezvous; rendezvous.{} = lambda *_: os._exit(9)"


@pytest.mark.parametrize(
    ("rank", "function", "said"), [(0, "_route", "the first rank stopped"), (1, "_gloo_group", "could not connect")]
)
def test_a_rank_that_dies_as_they_meet_stops_the_other(rank, function, said, run):
    commands = [["-c", IMPATIENT, *AVERAGE]] * 2
    commands[rank] = ["-c", DYING_AS_THEY_MEET.format(function) + IMPATIENT, *AVERAGE]
    _, error, code = srun(*commands)[1 - rank]
    assert code == 1 and said in error and os.listdir() == ["run"]


# A worker's failure counts as a restart on its own node only. The other node restarts because the membership changed.
RESTARTED = """
import os, sys, time
from pathlib import Path
import emacli
rank, count = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
if not Path("failed").exists():
    emacli.average("run", "first.pt", distributed=True)
    if rank:
        Path("failed").touch()
        sys.exit(1)
    time.sleep(120)
time.sleep(0 if rank else 2)  # so that the second rank finds the first attempt's keys
emacli.average("run", "second.pt", distributed=True)
print("restarts:", count)
"""


def test_nodes_whose_restart_counts_differ_after_a_torchrun_restart(run):
    Path("job.py").write_text(RESTARTED)
    options = ["--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    node = [*TORCHRUN, *options, f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--monitor-interval=0.1", "job.py"]
    outcomes = together([node, node], [LOOPBACK, LOOPBACK])
    assert [code for _, _, code in outcomes] == [0, 0], outcomes
    assert sorted(printed.partition("restarts: ")[2][0] for printed, _, _ in outcomes) == ["0", "1"]
    emacli.average("run", "alone.pt")
    assert Path("second.pt").read_bytes() == Path("alone.pt").read_bytes()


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


@pytest.mark.parametrize("placement", [(0, 1), (0, 0, 1)])
def test_two_nodes_whose_names_resolve_to_loopback(placement, run, nodes):
    step = {"SLURM_JOB_ID": "4711", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "node[0-1]"}
    commands = [[*nodes[node], sys.executable, *USUAL] for node in placement]
    for _, error, code in together(commands, [step] * len(commands)):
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
def test_absent_ranks_are_named(rank, said, store, monkeypatch):
    for name, value in (store[1] | {"RANK": str(rank), "WORLD_SIZE": "3"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(rendezvous, "TIMEOUT", timedelta(seconds=1))
    assert said in refusal(series([1, 3]), distributed=True)


def test_messages_keep_their_types_and_bits():
    def sent(value):
        return decode(json.loads(json.dumps(encode(value))))

    plain = {("\udc80", 2**70): [None, True, -0.0, 0.1 + 0.2, float("inf"), ("list",)], 3: Loss(np.float32(0.1), 2.0)}
    assert repr(sent(plain)) == repr(plain)
    tally = Tally(np.random.default_rng(0).normal(size=(3, 4)).T, np.zeros(0))
    copy = sent(tally)
    assert copy.stats.tobytes() == tally.stats.tobytes() and copy.distances.shape == (0,)
    assert copy.stats.strides == tally.stats.strides  # the order of a sum depends on them


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("pathlib", "Path"),
        ("emacli.storage.staging", "Path"),
        ("emacli.storage.staging", "Stage"),
        ("emacli.engine.ranks", "joined"),
        ("emacli.__main__", "main"),
    ],
)
def test_a_message_can_name_nothing_but_emaclis_records(module, name):
    with pytest.raises(emacli.EmacliError, match="no message of this emacli version"):
        decode(["record", module, name, {}])


def test_an_array_in_a_message_is_never_unpickled():
    np.save(file := io.BytesIO(), np.array([{}]))
    with pytest.raises(ValueError, match="allow_pickle"):
        decode(["numpy", file.getvalue().hex()])
