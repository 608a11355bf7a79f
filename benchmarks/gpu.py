"""Checks and times the GPU kernel: `python benchmarks/gpu.py [--no-gpu]`.

With a GPU, it runs the kernel's tests there, and then the benchmarks on CUDA and on the CPU. With `--no-gpu`, it runs
those tests in Triton's interpreter, compiles the kernel for two GPUs, and counts the calls that each block makes.

It works from a bare checkout and installs nothing, so emacli's dependencies, Triton and pytest must be there already.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NEEDED = ("torch", "triton", "llvmlite", "numpy", "safetensors", "typer", "zlib_ng", "threadpoolctl", "pytest")
WORKLOADS = ("fp32", "bf16", "lora", "sweep")
TESTS = ["-m", "pytest", "-q", "tests/test_arithmetic.py", "tests/test_engine.py", "tests/test_live.py"]


def describe():
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no usable GPU. --no-gpu checks what it can without one")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")


def compile_for_gpus():
    """Equal bits need sums that are not fused and keep subnormals; speed needs wide loads."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from emacli.engine.gpu import program

    variants = [
        *((kind, kind, "fp32") for kind in ("FLOAT32", "FLOAT16", "BFLOAT16")),
        *(("MIXED", "FLOAT32", "fp32"), ("FLOAT64", "FLOAT64", "fp64"), ("MIXED", "BFLOAT16", "fp64")),
    ]
    for architecture in (80, 90):
        for source, target, precision in variants:
            types = ["*i64"] * 3 + [f"*{precision}", "*fp64", "*fp64", "i64", "i32", "i32", "constexpr", "constexpr"]
            constants = {"source": getattr(program, source).value, "target": getattr(program, target).value}
            code = ASTSource(program.average, dict(zip(program.average.arg_names, types, strict=True)), constants)
            built = triton.compile(code, GPUTarget("cuda", architecture, 32), program.OPTIONS)
            ptx = built.asm["ptx"]
            assert not re.search(r"\bfma\.|\.ftz", ptx), "a fused or flushing instruction would change the bits"
            assert re.search(r"ld\.global\.(v4\.b32|v2\.b64)", ptx), "whole tiles are not read 16 bytes at a time"
            size = len(built.asm["cubin"])
            print(f"compiled for sm_{architecture}: {source} to {target}, {size:,} bytes, no FMA, 16-byte loads")


def count_launches():
    """Every call that would reach the GPU, for a job of one block."""
    import torch

    import emacli
    from emacli.engine import devices
    from emacli.engine.gpu import program

    counts = Counter()

    def counting(owner, name, label):
        original = getattr(owner, name)
        setattr(owner, name, lambda *a, **k: counts.update([label]) or original(*a, **k))

    counting(program.average, "run", "kernel launches")
    counting(torch.Tensor, "zero_", "fills")
    counting(torch.Tensor, "copy_", "transfers")
    devices.choose_machine = lambda plan, _, *rest: devices.gpu_machine(plan, "cpu:0", *rest[:-1])
    for inputs, outputs in ((2, 1), (32, 1), (4, 8), (2, 256)):
        with tempfile.TemporaryDirectory() as folder:
            for step in range(1, inputs + 1):
                torch.save({"a.w": torch.randn(300), "b.w": torch.randn(7)}, f"{folder}/step_{step}.pt")
            counts.clear()
            widths = [0.02 + index / 1000 for index in range(outputs)]
            emacli.average(folder, folder + "/out/{}.safetensors", sigma_rel=widths)
        print(f"{inputs} inputs, {outputs} outputs, per block:", ", ".join(f"{n} {k}" for k, n in counts.items()))
        assert counts["kernel launches"] == 1 and counts.total() <= 4


STEPS = {"describe": describe, "compile": compile_for_gpus, "count": count_launches}


def run(*arguments, **variables):
    """In a process of its own, since Triton chooses between compiling and interpreting on import."""
    print("\n$ python", *arguments, flush=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    if status := subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment | variables).returncode:
        sys.exit(status)


def main(argument=None):
    if argument in STEPS:
        return STEPS[argument]()
    if argument not in (None, "--no-gpu"):
        sys.exit(__doc__)
    if missing := [name for name in NEEDED if not find_spec(name)]:
        sys.exit(f"missing: {', '.join(missing)}. Without a package index, bring them in a folder on PYTHONPATH")
    if argument == "--no-gpu":
        run(*TESTS, "-k", "triton", CUDA_VISIBLE_DEVICES="")
        run("benchmarks/gpu.py", "compile", TRITON_INTERPRET="0")
        run("benchmarks/gpu.py", "count", TRITON_INTERPRET="1")
        return
    run("benchmarks/gpu.py", "describe")
    run(*TESTS)
    for device in ("cuda", "cpu"):
        run("benchmarks/live.py", "--device", device)
        run("benchmarks/speed.py", *WORKLOADS, "--device", device, "--runs", "2")


if __name__ == "__main__":
    main(*sys.argv[1:2])
