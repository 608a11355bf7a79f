"""Measures how the CPU kernel shares the GIL and hides slow reads: `python benchmarks/threads.py [FOLDER]`.

Linux only. FOLDER keeps the data, as `speed.py --folder` does. The last row needs FUSE and the fusepy package.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from importlib.util import find_spec
from pathlib import Path

import emacli
from emacli.engine import stream, tasks
from emacli.engine.cpu import walk
from emacli.engine.pace import cores

HERE = Path(__file__).resolve().parent
DELAY = 0.005  # of each request to the slow mount


def dataset(folder, name):
    if not (folder / name).exists():
        (folder / name).mkdir()
        subprocess.run([sys.executable, HERE / "data.py", name, folder / name], check=True)
    return folder / name


def seconds(run, output, *threads, cold=False, runs=7):
    """The median time for each number of threads, None being the default. They take turns, as the machine drifts."""
    times = {count: [] for count in threads}
    for count in threads * runs:
        output.unlink(missing_ok=True)
        os.sync()
        for file in run.iterdir() if cold else ():
            with file.open("rb") as handle:
                os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        times[count].append(emacli.average(run, output, decay=0.9999, threads=count).seconds)
    return map(statistics.median, times.values())


def gil_share(run, output):
    """The engine's CPU time outside the three calls that release the GIL. An upper bound: the timers count too."""
    spent, lock = {"all": 0.0, "released": 0.0}, threading.Lock()

    def timed(function, kind):
        def call(*arguments):
            started = time.thread_time()
            result = function(*arguments)
            taken = time.thread_time() - started
            with lock:
                spent[kind] += taken if threading.current_thread() is not threading.main_thread() else 0
            return result

        return call

    compiled = walk.walk()
    patches = [
        (walk, "walk", lambda: compiled._replace(call=timed(compiled.call, "released"))),
        *((os, name, timed(getattr(os, name), "released")) for name in ("pwrite", "posix_fadvise")),
        (stream._Crew, "_work", timed(stream._Crew._work, "all")),
        (tasks.Tasks, "_prepare", timed(tasks.Tasks._prepare, "all")),
    ]
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in patches]
    for patch in patches:
        setattr(*patch)
    seconds(run, output, None)
    for original in originals:
        setattr(*original)
    return 1 - spent["released"] / spent["all"]


def serve_slowly(source, mount):
    from fuse import FUSE, Operations

    class Delayed(Operations):
        def getattr(self, path, _=None):
            status = os.stat(source + path)
            return {field: getattr(status, field) for field in ("st_mode", "st_size", "st_mtime", "st_nlink")}

        def readdir(self, path, _):
            return os.listdir(source + path)

        def read(self, path, size, offset, _):
            time.sleep(DELAY)
            with open(source + path, "rb", buffering=0) as file:
                return os.pread(file.fileno(), size, offset)

    FUSE(Delayed(), mount, foreground=True, ro=True, direct_io=True)  # as most mounted buckets do, with no read-ahead


def slow_mount_rows(run, output):
    with tempfile.TemporaryDirectory() as mount:
        server = subprocess.Popen([sys.executable, __file__, "serve", run, mount])
        try:
            while not os.path.ismount(mount) and server.poll() is None:
                time.sleep(0.1)
            fixed, usual = seconds(Path(mount), output, cores(), None, cold=True, runs=1)
            title = f"LoRA, on a mount that answers after {DELAY * 1000:g} ms"
            print(f"| {title}, `--threads {cores()}` and the default | {fixed:.2f} s, {usual:.2f} s |")
        finally:
            server.terminate()
            server.wait()


def main(folder):
    output = folder / "threads.safetensors"
    print("| Measurement | Result |\n|---|---|")
    for name in ("fp32", "bf16"):
        run = dataset(folder, name)
        usual, many = seconds(run, output, None, 64)
        print(f"| {name}, `--threads 64` against the default | {many:.2f} s, {usual:.2f} s: {many / usual:.2f}x |")
        print(f"| {name}, share of the workers' time with the GIL | {gil_share(run, output):.1%} |")
        fixed, usual = seconds(run, output, cores(), None, cold=True)
        print(f"| {name}, cold cache, `--threads {cores()}` and the default | {fixed:.2f} s, {usual:.2f} s |")
    if find_spec("fuse"):
        slow_mount_rows(dataset(folder, "lora"), output)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve_slowly(*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory(dir=".", prefix=".benchmark-") as scratch:
            main(Path(sys.argv[1] if sys.argv[1:] else scratch).resolve())
