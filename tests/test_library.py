"""emacli as a guest in another program."""

import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import load, python, refusal, series

import emacli
from emacli.engine import stream
from emacli.engine.sinks.files import FileSink
from emacli.engine.worker import Worker


def test_a_switch_counts_by_its_truth():
    emacli.average(series([1]), "out.pt")
    assert "already exists" in refusal("run", "out.pt", force=0)
    assert emacli.average("run", "out.pt", force=1, dry_run=0).dry_run is False


def test_a_repeated_flag_is_a_list_or_an_error(cli):
    series([1, 3])
    done = cli("average", "run", "--decay", "0.99", "--decay=0.999", "-o", "out.pt")
    assert done.code == 2 and "--decay is given twice" in done.err
    assert cli("average", "run", "--copy", "*.bias", "--copy", "*.weight", "-o", "out.pt").code == 0
    assert {tensor.max().item() for tensor in load("out.pt").values()} == {3}


def test_each_caller_reads_its_own_spelling(cli):
    emacli.average(series([1]), "out.pt")
    with pytest.raises(emacli.EmacliError, match="Add force=True to"):
        emacli.average("run", "out.pt")
    assert "Add --force to" in cli("average", "run", "-o", "out.pt").err


def test_calls_from_threads_leave_the_host_alone():
    series(range(1, 30))
    before = gc.get_threshold(), gc.isenabled(), dict(os.environ)
    with ThreadPoolExecutor(4) as pool:
        reports = list(pool.map(lambda n: emacli.average("run", f"{n}.pt", last=n), range(1, 13)))
    assert (gc.get_threshold(), gc.isenabled(), dict(os.environ)) == before
    assert [load(f"{n}.pt")["layer.bias"][0].item() for n in range(1, 13)] == [29 - (n - 1) / 2 for n in range(1, 13)]
    assert len(repr(reports[-1])) < 500 and len(repr(emacli.inspect("run"))) < 500


FORKS = """
import os, signal, threading, time, emacli
from emacli.engine.cpu import builder

def compile_slowly():
    with builder._lock:
        holding.set()
        time.sleep(0.3)

emacli.average("run", "parent.pt")
holding = threading.Event()
threading.Thread(target=compile_slowly).start()
holding.wait()
if not os.fork():
    signal.alarm(60)
    emacli.average("run", "child.pt")
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="fork")
def test_a_fork_while_another_thread_compiles():
    series([1, 3])
    python(FORKS)
    assert load("child.pt")["layer.bias"][0] == 2


STALLS = """
import threading
from emacli.cli.main import main
from emacli.engine.worker import Worker
Worker.run = lambda *_: (print("stalled", flush=True), threading.Event().wait())
main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_read_that_never_returns_does_not_hold_up_a_stop(name):
    command = [sys.executable, "-c", STALLS, "average", *series([1, 3]), "-o", "out.pt"]
    heed = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=heed) as process:
        process.stdout.readline()
        process.send_signal(getattr(signal, name))
        try:
            assert process.wait(60) == 128 + getattr(signal, name)
        finally:
            process.kill()
    assert os.listdir() == ["run"]


def test_a_thread_that_was_left_behind_writes_nothing(monkeypatch):
    average, stalled, released, written = Worker._average, [], threading.Event(), []

    def stalling(*arguments):
        slabs = average(*arguments)
        stalled.append(threading.current_thread())
        released.wait(60)
        return slabs

    def interrupt(*_):
        if stalled:
            raise KeyboardInterrupt

    monkeypatch.setattr(Worker, "_average", stalling)
    monkeypatch.setattr(FileSink, "write", lambda *arguments: written.append(arguments))
    monkeypatch.setattr(stream, "PATIENCE_SECONDS", 0.01)
    with pytest.raises(KeyboardInterrupt):
        emacli.average(series([1, 3]), "out.pt", progress=interrupt)
    released.set()
    stalled[0].join()
    assert not written and not Path("out.pt").exists()
