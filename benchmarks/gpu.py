"""Times emacli on a GPU, beside torch scripts on the same card: `python benchmarks/gpu.py [PART ...] [--no-gpu]`.

It needs 60 GB on the GPU and 15 GB of disk. `--no-gpu` needs neither, and reports on the compiled kernel instead.
It works from a bare checkout and installs nothing, so emacli's dependencies and Triton must be there already.
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

import data  # noqa: E402
import live  # noqa: E402
import scripts  # noqa: E402
import speed  # noqa: E402
import torch  # noqa: E402
import training  # noqa: E402

import emacli  # noqa: E402
from emacli.engine.pace import cores  # noqa: E402

GPU = "cuda"
DATASETS, DECAY = ("fp32", "bf16", "lora"), 0.9999
DEVICES = ("auto", "cpu", GPU)


def checkpoints(name, scratch):
    if not (folder := scratch / name).exists():
        folder.mkdir()
        data.DATASETS[name](folder)
    return sorted(folder.iterdir(), key=lambda path: int(path.stem.removeprefix("step_")))


def header(*columns):
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|", flush=True)


def in_memory(_):
    live.table(GPU)


def file_to_file(paths, coefficients, scratch):
    """Whole processes. The script's time is that of its faster device."""
    outputs, listed = scratch / "outputs", scratch / "coefficients.json"
    listed.write_text(json.dumps([coefficients]))

    def seconds(*command):
        return speed.measure([sys.executable, *command, *paths], outputs, 2, [])[0]

    out = outputs / "out.safetensors"
    script = min(seconds(HERE / "scripts.py", "average", device, out, listed) for device in ("cpu", GPU))
    command = ("-m", "emacli", "average", "--decay", DECAY, "-o", out)
    return script, [seconds(*command, "--device", device) for device in DEVICES]


def files_to_model(paths, coefficients, _):
    """Calls in a process that has loaded torch and started the GPU."""
    model = {name: tensor.to(GPU) for name, tensor in scripts.load(paths[0]).items()}
    expected = {name: torch.empty_like(tensor) for name, tensor in model.items()}

    def script(device):
        (totals,) = scripts.float32_sums(paths, [coefficients], device)[0]
        for name, total in totals.items():
            expected[name].copy_(total.to(expected[name].dtype))

    theirs = min(live.median_time(GPU, lambda _, on=device: script(on), runs=3) for device in ("cpu", GPU))
    ours = []
    for device in DEVICES:
        ours.append(live.median_time(GPU, lambda _, on=device: emacli.average(paths, model, decay=DECAY, device=on), 3))
        torch.testing.assert_close(model, expected, rtol=2e-2, atol=1e-6)
    return theirs, ours


def from_files(scratch):
    header("From files", "Into", "Best torch script", *(f"`--device {device}`" for device in DEVICES))
    for name in DATASETS:
        paths = checkpoints(name, scratch)
        coefficients = emacli.average(paths, {}, decay=DECAY, dry_run=True).outputs[0].coefficients
        for output, timed in (("a file", file_to_file), ("a model on the GPU", files_to_model)):
            script, ours = timed(paths, coefficients, scratch)
            cells = " | ".join(f"{own:.2f} s, {script / own:.1f}x" for own in ours)
            print(f"| {speed.WORKLOADS[name].title} | {output} | {script:.2f} s | {cells} |", flush=True)


def recorder(scratch):
    training.table(GPU, scratch)


def threads(scratch):
    """From the page cache into tensors on the host, so that no disk sets the pace."""
    counts = sorted({min(2**power, cores()) for power in range(8)})
    header("CPU threads", *map(str, counts))
    for name in DATASETS:
        paths = checkpoints(name, scratch)
        emacli.average(paths, model := {}, decay=DECAY)
        times = [
            statistics.median(emacli.average(paths, model, decay=DECAY, threads=count).seconds for _ in range(3))
            for count in counts
        ]
        cells = " | ".join(f"{own:.2f} s, {times[0] / own:.1f}x" for own in times)
        print(f"| {speed.WORKLOADS[name].title} | {cells} |", flush=True)


PARTS = {"memory": in_memory, "files": from_files, "recorder": recorder, "threads": threads}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(PARTS)}")
    parser.add_argument("--no-gpu", action="store_true")
    arguments = parser.parse_args()
    if arguments.no_gpu:  # in two processes, since Triton chooses between compiling and interpreting on import
        for step, interprets in (("compile", "0"), ("count", "1")):
            variables = {"TRITON_INTERPRET": interprets, "PYTHONPATH": os.pathsep.join(sys.path)}
            subprocess.run([sys.executable, HERE / "gpu_kernel.py", step], env=os.environ | variables, check=True)
        return
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no usable GPU. --no-gpu checks what it can without one")
    print(f"{torch.cuda.get_device_name()}, {cores()} CPU cores, torch {torch.__version__}")
    compileall.compile_dir(HERE.parent / "emacli", quiet=1)  # as installing it would
    with tempfile.TemporaryDirectory(dir=".", prefix=".benchmark-") as scratch:
        for part in arguments.parts or PARTS:
            print(flush=True)
            PARTS[part](Path(scratch).resolve())
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
