"""Writing to a local S3 server, and reading from a local mock hub. Prints Markdown tables. Linux only.

    python benchmarks/buckets.py [--megabytes 400] [--runs 2] [--folder DIR]

Needs the `test` extra. The server, moto, shares the machine's cores with what is timed. Until the timings are done
this process imports nothing large, since a child's peak memory starts from its parent's.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from speed import COMPARE, HERE, PYTHON

INPUTS = 4
MAKE = """
import sys, torch
from safetensors.torch import save_file
layers = {f"layers.{n}.weight": torch.randn(2048, 2048).bfloat16() for n in range(int(sys.argv[1]) * 10**6 >> 23)}
layers |= {name.replace("weight", "norm"): torch.randn(2048) for name in layers}
for step, path in enumerate(sys.argv[2:]):
    save_file({name: layers[name] + step / 64 for name in sorted(layers)}, path)
"""
# boto3's transfer manager sends ten parts at once.
SCRIPT_AND_UPLOAD = """
import os, sys, boto3
sys.path.insert(0, "benchmarks")
import scripts
scripts.main("average", "cpu", *sys.argv[1:])
boto3.client("s3").upload_file(sys.argv[1], "bucket", "script/" + os.path.basename(sys.argv[1]))
"""
# In one request, since moto reads the whole object for each range.
DOWNLOAD = """
import shutil, sys, boto3
with open(sys.argv[2], "wb") as file:
    shutil.copyfileobj(boto3.client("s3").get_object(Bucket="bucket", Key=sys.argv[1])["Body"], file)
"""


def run(*command):
    subprocess.run([PYTHON, *map(str, command)], check=True, cwd=HERE.parent)


@contextmanager
def s3_server():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ |= {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing", "no_proxy": "127.0.0.1"}
    os.environ |= {"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
    os.environ |= dict.fromkeys(["AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL"], f"http://127.0.0.1:{port}")
    command = [PYTHON, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            run("-c", "import boto3; boto3.client('s3').create_bucket(Bucket='bucket')")
            yield
        finally:
            server.terminate()


def disk_in_use(process, scratch):
    """The files in the folder, and those that the process holds open there without a name."""
    sizes = {}
    with suppress(OSError):  # it has just closed one, or ended
        for path in [*scratch.iterdir(), *Path(f"/proc/{process.pid}/fd").iterdir()]:
            if os.path.realpath(path).startswith(str(scratch)):
                status = path.stat()
                sizes[status.st_ino] = 512 * status.st_blocks
    return sum(sizes.values())


def measure(command, scratch):
    """Seconds, peak memory in MB and peak scratch disk in MB."""
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    started, disk = time.perf_counter(), 0
    process = subprocess.Popen([PYTHON, *map(str, command)], cwd=HERE.parent, env=os.environ | {"TMPDIR": str(scratch)})
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        disk = max(disk, disk_in_use(process, scratch))
        time.sleep(0.02)
    if ended[1]:
        sys.exit(f"{command} failed")
    return time.perf_counter() - started, ended[2].ru_maxrss * 1024 / 1e6, disk / 1e6


def upload_rows(folder, megabytes, runs):
    inputs, scratch = [folder / f"step_{step}.safetensors" for step in range(1, INPUTS + 1)], folder / "scratch"
    run("-c", MAKE, megabytes, *inputs)
    (coefficients := folder / "coefficients.json").write_text(json.dumps([[1 / INPUTS] * INPUTS]))
    print(f"| {INPUTS} files of {megabytes} MB, to S3 | Seconds | Peak memory, MB | Peak scratch disk, MB |")
    print("|---|---|---|---|")
    with s3_server():
        for name in ("out.safetensors", "out.pt"):
            commands = {
                "emacli": ["-m", "emacli", "average", *inputs, "-o", f"s3://bucket/{name}", "--force", "--quiet"],
                "tuned script, then upload": ["-c", SCRIPT_AND_UPLOAD, scratch / name, coefficients, *inputs],
            }
            results = [[measure(command, scratch) for command in commands.values()] for _ in range(runs)]
            run("-c", DOWNLOAD, name, folder / name)
            run("-c", COMPARE, HERE, folder / name, scratch / name)
            for title, own in zip(commands, zip(*results, strict=True), strict=True):
                seconds, memory, disk = zip(*own, strict=True)
                row = f"{min(seconds):.2f} | {max(memory):,.0f} | {max(disk):,.0f}"
                print(f"| `{Path(name).suffix}`: {title} | {row} |", flush=True)


def hub_rows(folder):
    import torch
    from safetensors.torch import save_file

    sys.path.insert(0, str(HERE.parent / "tests"))
    from servers import Hub, local_endpoints

    def tensors(prefix=""):
        return {f"{prefix}layers.{n}.weight": torch.randn(256, 512) for n in range(40)}

    (repository := folder / "repository").mkdir()
    for step in (1, 2):
        save_file(tensors(), repository / f"step_{step}.safetensors")
    torch.save({"model": tensors(), "ema": tensors(), "optimizer": {"state": tensors()}}, repository / "state.pt")
    one_set = sum(tensor.nbytes for tensor in tensors().values())
    jobs = {
        "`average` of 2 safetensors files": (["average", "hf://owner/repo/step_*.safetensors"], 2 * one_set),
        "`extract-ema` from a training state": (["extract-ema", "hf://owner/repo/state.pt"], one_set),
    }
    print("\n| From `hf://` | Needed, MB | Fetched over needed | Range requests | Requests to the hub |")
    print("|---|---|---|---|---|")
    hub = Hub()
    hub.push(repository)
    with local_endpoints(), hub.running() as url:
        os.environ["HF_ENDPOINT"] = url
        for title, (arguments, needed) in jobs.items():
            hub.sent.clear()
            hub.requests.clear()
            run("-m", "emacli", *arguments, "-o", folder / "from-hub.safetensors", "--force", "--quiet")
            counts = f"{sum(hub.sent) / needed:.3f} | {len(hub.sent)} | {len(hub.requests)}"
            print(f"| {title} | {needed / 1e6:.0f} | {counts} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=400, help="of each input, and of the output")
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--folder", help="where the data goes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        upload_rows(Path(folder).resolve(), options.megabytes, options.runs)
        hub_rows(Path(folder).resolve())


if __name__ == "__main__":
    main()
