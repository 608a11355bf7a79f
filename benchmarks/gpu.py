"""Runs the GPU tests, then the benchmark on CUDA and on the CPU: `python benchmarks/gpu.py`.

Works from a bare checkout and installs nothing, so emacli's dependencies and pytest must be there already.
"""

import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NEEDED = ("torch", "numpy", "safetensors", "typer", "zlib_ng", "threadpoolctl", "pytest")
WORKLOADS = ("fp32", "bf16", "lora", "sweep")


def upload_rate():
    import torch

    host = torch.empty(1 << 28, dtype=torch.uint8, pin_memory=True)
    device = host.cuda()
    started = time.perf_counter()
    for _ in range(8):
        device.copy_(host, non_blocking=True)
    torch.cuda.synchronize()
    return 8 * len(host) / (time.perf_counter() - started)


def main():
    if sys.argv[1:] == ["describe"]:  # in a process of its own, so that this one stays small
        import torch

        if not torch.cuda.is_available():
            sys.exit(f"torch {torch.__version__} finds no usable GPU")
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, uploads at {upload_rate() / 1e9:.1f} GB/s")
        return
    if missing := [name for name in NEEDED if not find_spec(name)]:
        sys.exit(f"missing: {', '.join(missing)}. Without a package index, bring them in a folder on PYTHONPATH")
    devices = ["cuda", "cpu"] if find_spec("llvmlite") else ["cuda"]  # only the CPU kernel needs it
    steps = [
        [__file__, "describe"],
        ["-m", "pytest", "-q", "tests/test_arithmetic.py", "-k", "cuda"],
        *(["benchmarks/speed.py", *WORKLOADS, "--device", device, "--runs", "2"] for device in devices),
    ]
    for step in steps:
        print("\n$ python", *step, flush=True)
        if status := subprocess.run([sys.executable, *step], cwd=ROOT).returncode:
            sys.exit(status)


if __name__ == "__main__":
    main()
