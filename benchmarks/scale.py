"""Distributed checkpoints at pretraining size, on a disk and in a bucket. Prints a Markdown table. Linux only.

    python benchmarks/scale.py [ROW ...] [--runs 3] [--folder DIR]

Making the metadata of 4,096 ranks takes 6 GB of memory and 5 GB of disk. The bucket is a local server, and needs s3fs.
"""

import argparse
import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

from speed import COMPARE, DECAY, HERE, PYTHON, measure

sys.path.append(str(HERE.parent / "tests"))
from slow_bucket import serving

AVERAGE = [PYTHON, "-m", "emacli", "average"]
DELAY = 0.05

# Only the call is timed: neither importing torch, nor freeing what it read.
READ_METADATA = """
import os, sys, time
from torch.distributed.checkpoint import FileSystemReader
started = time.perf_counter()
metadata = FileSystemReader(sys.argv[1]).read_metadata()
print(time.perf_counter() - started, flush=True)
os._exit(0)
"""
COUNT_CHUNKS = """
import sys
from torch.distributed.checkpoint import FileSystemReader
items = [item for path in sys.argv[1:] for item in FileSystemReader(path).read_metadata().storage_data]
print(sum(item.fqn.startswith("model.") for item in items))
"""
DOWNLOAD = """
import fsspec, sys
bucket = fsspec.filesystem("s3", config_kwargs={"max_pool_connections": 64})
keys = bucket.find(sys.argv[1])
bucket.get(keys, [f"{sys.argv[2]}/{key.split('/', 2)[2]}" for key in keys], batch_size=64)
"""


def printed(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, check=True, cwd=HERE.parent).stdout


def plan_512(data, scratch, runs):
    (save,) = data.iterdir()
    seconds, memory = measure([*AVERAGE, save, "--dry-run", "-o", scratch / "merged"], scratch, runs, [])
    theirs = min(float(printed(PYTHON, "-c", READ_METADATA, save)) for _ in range(runs))
    title = "Plan 723 tensors on 512 ranks"
    return title, f"{seconds:.2f} s, {memory:,.0f} MB", f"torch's `read_metadata`: {theirs:.2f} s", theirs / seconds


def plan_4096(data, scratch, _runs):
    seconds, memory = measure([*AVERAGE, data, "--dry-run", "-o", scratch / "merged"], scratch, 1, [])
    return "Plan ten saves on 4,096 ranks", f"{seconds:.0f} s, {memory:,.0f} MB", "", None


@contextmanager
def bucket_of(data, delay):
    with serving(data.parent, delay) as server:
        environment = server.environment
        with patch.dict(os.environ, environment):
            yield server, f"s3://bucket/{data.name}"


def requests(data, scratch, _runs):
    chunks = int(printed(PYTHON, "-c", COUNT_CHUNKS, *data.iterdir()))
    stored = sum(file.stat().st_size for file in data.rglob("*.distcp"))
    with bucket_of(data, 0) as (server, url):
        measure([*AVERAGE, url, *DECAY, "-o", scratch / "out.safetensors"], scratch, 1, [])
    ours = f"{len(server.requests) / chunks:.3f} a chunk, {server.bytes_sent / stored:.0%} of the bytes"
    return f"Requests for {chunks:,} chunks of weights, beside Adam's state", ours, "", None


def race(title, data, scratch, runs):
    ours, theirs, copy = (scratch / name for name in ("ours", "theirs", "copy"))
    with bucket_of(data, DELAY) as (_, url):
        seconds, memory = measure([*AVERAGE, url, *DECAY, "-o", ours / "out.safetensors"], ours, runs, [])
        download, _ = measure([PYTHON, "-c", DOWNLOAD, url, copy], copy, runs, [])
    plan = json.loads(printed(*AVERAGE, data, *DECAY, "-o", scratch / "out.safetensors", "--dry-run", "--json"))
    (scratch / "coefficients.json").write_text(json.dumps([plan["outputs"][0]["coefficients"]]))
    script = [PYTHON, HERE / "scripts.py", "average", "cpu", theirs / "out.safetensors", scratch / "coefficients.json"]
    summing, script_memory = measure([*script, *sorted(copy.iterdir())], theirs, runs, [])
    printed(PYTHON, "-c", COMPARE, HERE, ours / "out.safetensors", theirs / "out.safetensors")
    other = f"download, then the tuned script: {download:.1f} + {summing:.1f} s, {script_memory:,.0f} MB"
    return title, f"{seconds:.1f} s, {memory:,.0f} MB", other, (download + summing) / seconds


# Each row's data, and what measures it.
ROWS = {
    "plan-512": ("512", plan_512),
    "plan-4096": ("4096", plan_4096),
    "requests": ("adam", requests),
    "s3": ("adam", partial(race, "S3 with 50 ms of delay: 49M values, 4 saves of 16 ranks, with Adam's state")),
    "s3-weights": ("weights", partial(race, "the same, saved without it")),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"default: all of {', '.join(ROWS)}")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="keep the data here; by default it is deleted as soon as used")
    arguments = parser.parse_args()
    rows = [ROWS[name] for name in arguments.rows or ROWS]
    compileall.compile_dir(HERE.parent / "emacli", quiet=1)  # as installing it would
    print("| Workload | emacli | Compared with | Speed-up |")
    print("|---" * 4 + "|")
    with tempfile.TemporaryDirectory(dir=".", prefix=".benchmark-") as temporary:  # /tmp may be in memory
        folder, scratch = (arguments.folder or Path(temporary)).resolve(), Path(temporary, "scratch").resolve()
        for index, (dataset, row) in enumerate(rows):
            if not (data := folder / dataset).exists():
                data.mkdir(parents=True)
                subprocess.run([PYTHON, HERE / "scale_data.py", dataset, data], check=True)
            scratch.mkdir()
            title, ours, theirs, ratio = row(data, scratch, arguments.runs)
            print(f"| {title} | {ours} | {theirs} | {f'{ratio:.1f}x' if ratio else ''} |", flush=True)
            shutil.rmtree(scratch)
            if not arguments.folder and all(later != dataset for later, _ in rows[index + 1 :]):
                shutil.rmtree(data)


if __name__ == "__main__":
    main()
