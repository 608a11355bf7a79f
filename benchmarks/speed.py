"""Times whole processes side by side, and prints a Markdown table. Linux only.

    python benchmarks/speed.py [WORKLOAD ...] [--device cuda] [--runs 3] [--folder DIR]

This process imports nothing large, since a child's peak memory starts from its parent's.
"""

import argparse
import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
PYTHON = sys.executable
DECAY = ("--decay", "0.9999")


@dataclass
class Workload:
    title: str
    dataset: str
    options: tuple = DECAY
    task: str = "average"
    output: str = "out.safetensors"
    cold: bool = False
    mergekit: bool = False


SWEEP = ("--stored-sigma-rel", "0.1", "--sigma-rel", "0.11:0.18:0.01")
WORKLOADS = {
    "fp32": Workload("fp32, 124M values, 8 nested `.pt`", "fp32"),
    "fp32-cold": Workload("the same, cold cache", "fp32", cold=True),
    "pt-out": Workload("the same, `.pt` output", "fp32", output="out.pt"),
    "bf16": Workload("bf16, 354M values, 8 safetensors", "bf16", mergekit=True),
    "bf16-cold": Workload("the same, cold cache", "bf16", cold=True),
    "shards": Workload("the same, in 3 to 5 shards each", "shards"),
    "large": Workload("bf16, 774M values, 8 safetensors", "large"),
    "lora": Workload("fp16 LoRA, 1,200 tensors, 16 files", "lora", mergekit=True),
    "sweep": Workload("8 outputs from 32 fp16 snapshots of 64M", "snapshots", SWEEP, output="out-{}.safetensors"),
    "dcp-rows": Workload("distributed checkpoint, 124M, 4 saves", "dcp-rows"),
    "dcp-columns": Workload("the same, column shards", "dcp-columns"),
    "zero": Workload("DeepSpeed ZeRO 2, 124M, 4 saves", "zero"),
    "nemo": Workload("`.nemo`, 124M, 4 files", "nemo"),
    "legacy": Workload("legacy torch, 124M, 4 files", "legacy"),
    "deflated": Workload("deflated zips, 14M, 4 files", "deflated"),
    "tiny": Workload("30,000 tiny tensors, 8 safetensors", "tiny"),
    "tiny-pt": Workload("30,000 tiny tensors, 8 `.pt`", "tiny-pt"),
    "long": Workload("5,000 tiny tensors, 100 `.pt`", "long", ("--decay", "0.99998")),
    "huge": Workload("one 1 GB tensor, 4 files", "huge"),
    "many": Workload("1M values, 500 `.pt`", "many", ("--decay", "0.999995")),
    "mixed": Workload("mixed dtypes, 124M, 8 files", "mixed"),
    "channels-last": Workload("channels_last, 88M, 8 `.pt`", "channels-last"),
    "transposed": Workload("every matrix transposed, 124M, 8 `.pt`", "transposed"),
    "small": Workload("60k values, 4 `.pt`", "small"),
    "bundle": Workload(
        "`--bundle`, 4 files of 2 GB with Adam state", "training-state", (*DECAY, "--bundle"), "bundle", "out.pt"
    ),
    "dcp-out": Workload(
        "`--format dcp`, 124M, 4 distributed checkpoints", "dcp-adam", (*DECAY, "--format", "dcp"), "dcp", "out"
    ),
    "dcp-bundle": Workload(
        "`--bundle` of those, with Adam state", "dcp-adam", (*DECAY, "--bundle"), "dcp-bundle", "out"
    ),
    "zero-bundle": Workload(
        "`--bundle`, ZeRO 2, 124M, 4 saves with Adam state", "zero-adam", (*DECAY, "--bundle"), "zero-bundle", "out"
    ),
    "extract-ema": Workload("`extract-ema` from one of them", "training-state", (), "extract-ema"),
    "inspect": Workload("`inspect` of one of them", "training-state", (), "inspect"),
}

COMPARE = """
import sys, torch
from pathlib import Path
sys.path.insert(0, sys.argv.pop(1))
from scripts import written
a, b = (written(Path(path)) for path in sys.argv[1:])
assert a.keys() == b.keys()
for name in a:
    assert torch.allclose(a[name], b[name], rtol=2 * torch.finfo(a[name].dtype).eps, atol=1e-6), name
"""


def measure(command, outputs, runs, evict):
    """The best wall time in seconds, and the peak memory in MB."""
    results = []
    for _ in range(runs):
        shutil.rmtree(outputs, ignore_errors=True)
        outputs.mkdir()
        os.sync()
        for file in evict:
            with file.open("rb") as handle:
                os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with tempfile.TemporaryFile() as log:
            started = time.perf_counter()
            process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=HERE.parent)
            _, status, usage = os.wait4(process.pid, 0)
            results.append((time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6))
            if status:
                log.seek(0)
                sys.exit(f"{command[:4]} failed:\n{log.read().decode()[-2000:]}")
    return min(results)


def call_time(command, outputs):
    shutil.rmtree(outputs)
    os.sync()
    timed = subprocess.run([*map(str, command), "--json"], capture_output=True, cwd=HERE.parent)
    return json.loads(timed.stdout)["seconds"]


def row(workload, folder, device, runs):
    data = folder / workload.dataset
    if not data.exists():
        data.mkdir()
        subprocess.run([PYTHON, HERE / "data.py", workload.dataset, data], check=True)
    inputs = sorted(data.glob("[!.]*"), key=lambda path: int("".join(filter(str.isdigit, path.name))))
    subcommand = workload.task if workload.task in ("extract-ema", "inspect") else "average"
    inputs = inputs if subcommand == "average" else inputs[-1:]
    files = [file for path in inputs for file in ([path] if path.is_file() else sorted(path.iterdir()))]
    ours, theirs, evict = folder / "ours", folder / "theirs", files * workload.cold

    command = [PYTHON, "-m", "emacli", subcommand, *inputs]
    plan = {"outputs": [], "bytes_read": 0}
    if workload.task != "inspect":
        command += [*workload.options, "-o", ours / workload.output, "--device", device]
        dry_run = [*map(str, command), "--dry-run", "--json"]
        plan = json.loads(subprocess.run(dry_run, capture_output=True, check=True, cwd=HERE.parent).stdout)
    (folder / "coefficients.json").write_text(json.dumps([output["coefficients"] for output in plan["outputs"]]))
    script = [
        PYTHON,
        HERE / "scripts.py",
        workload.task,
        device,
        theirs / workload.output,
        folder / "coefficients.json",
    ]
    written = sum(output["bytes"] for output in plan["outputs"])
    floor = [PYTHON, HERE / "floor.py", folder / "floor" / "out", plan["bytes_read"], written, *files]

    script_time, script_memory = measure([*script, *inputs], theirs, runs, evict)
    time_taken, memory = measure(command, ours, runs, evict)
    floor_time, _ = measure(floor, folder / "floor", runs, evict)
    call = ""
    if plan["outputs"] and not workload.cold:  # the API's own time, without starting Python and importing
        call = f"{min(call_time(command, ours) for _ in range(runs)):.2f} s"
    if plan["outputs"]:
        pair = [plan["outputs"][0]["path"], str(theirs / workload.output).replace("{}", "0")]
        subprocess.run([PYTHON, "-c", COMPARE, HERE, *pair], check=True)
    mergekit = ""
    if workload.mergekit and shutil.which("mergekit-pytorch"):
        weights = zip(inputs, plan["outputs"][0]["coefficients"], strict=True)
        models = [{"model": str(path), "parameters": {"weight": weight}} for path, weight in weights]
        (folder / "merge.yml").write_text(json.dumps({"merge_method": "linear", "models": models}))
        mergekit = "{:.1f} s, {:,.0f} MB".format(
            *measure(["mergekit-pytorch", folder / "merge.yml", theirs], theirs, 1, evict)
        )
    return (
        f"| {workload.title} | {time_taken:.2f} s, {memory:,.0f} MB | {script_time:.2f} s, {script_memory:,.0f} MB "
        f"| {script_time / time_taken:.1f}x | {call} | {floor_time:.2f} s | {mergekit} |"
    ), script_time / time_taken


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keep the data here; by default it is deleted as soon as used")
    arguments = parser.parse_args()
    workloads = [WORKLOADS[name] for name in arguments.workloads or WORKLOADS]
    compileall.compile_dir(HERE.parent / "emacli", quiet=1)  # as installing it would
    print("| Workload | emacli | Tuned script | Speed-up | API call | I/O floor | mergekit |")
    print("|---" * 7 + "|")
    product = 1.0
    with tempfile.TemporaryDirectory(dir=".", prefix=".benchmark-") as scratch:  # /tmp may be in memory
        folder = (arguments.folder or Path(scratch)).resolve()
        folder.mkdir(exist_ok=True)
        for index, workload in enumerate(workloads):
            text, ratio = row(workload, folder, arguments.device, arguments.runs)
            print(text, flush=True)
            product *= ratio
            if not arguments.folder and all(later.dataset != workload.dataset for later in workloads[index + 1 :]):
                shutil.rmtree(folder / workload.dataset)
    print(f"\nGeometric mean of the speed-ups: {product ** (1 / len(workloads)):.1f}x")


if __name__ == "__main__":
    main()
