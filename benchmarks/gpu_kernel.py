"""What can be said of the GPU kernel without a GPU. `benchmarks/gpu.py --no-gpu` runs both steps.

`compile` reads the code that Triton makes for an A100 and an H100. `count` runs a call in Triton's interpreter.
"""

import math
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import numpy as np
import torch
import triton
from data import LORA, MEDIUM, SMALL
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.interpreter import InterpreterBuilder

import emacli
from emacli.engine import devices
from emacli.engine.gpu import launch, program

# The inputs' and the output's type, the sum's, and the values in a vector.
VARIANTS = [
    *(("FLOAT32", "FLOAT32", "fp32", 4), ("BFLOAT16", "BFLOAT16", "fp32", 8), ("FLOAT16", "FLOAT16", "fp32", 8)),
    *(("FLOAT32", "BFLOAT16", "fp32", 8), ("MIXED", "FLOAT32", "fp32", 8), ("FLOAT64", "FLOAT64", "fp64", 2)),
]
WORKLOADS = {
    "fp32, 124M values, 8 inputs": (SMALL, 8, 4),
    "the same, after one tensor of 7 values": ({"odd": (7,)} | SMALL, 8, 4),
    "bf16, 354M values, 8 inputs": (MEDIUM, 8, 2),
    "fp16 LoRA, 16 inputs": (LORA, 16, 2),
}


def registers(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"REG:(\d+)", usage)[1])


def compile_for_gpus():
    print("| GPU | Inputs | Output | 16-byte loads | 16-byte stores | Registers | Barriers |\n" + "|---" * 7 + "|")
    for architecture in (80, 90):
        for source, target, precision, vector in VARIANTS:
            constants = launch.constants(getattr(program, source).value, getattr(program, target).value, vector)
            types = ["*i64", "*i64", "i32", "i32", "*i64", f"*{precision}", "*fp64", "*fp64", "i64", *["i32"] * 3]
            signature = dict(zip(program.average.arg_names, types + ["constexpr"] * len(constants), strict=True))
            code = ASTSource(program.average, signature, constants)
            built = triton.compile(code, GPUTarget("cuda", architecture, 32), launch.OPTIONS).asm
            ptx = built["ptx"]
            # An addition or product with no rounding mode is one that the assembler may fuse.
            assert not re.search(r"\bfma\.|\.ftz|\s(add|sub|mul)\.f(32|64)", ptx), "this would not give the CPU's bits"
            loads, stores = (len(re.findall(rf"{kind}\.global\.(v4\.b32|v2\.b64)", ptx)) for kind in ("ld", "st"))
            barriers = len(re.findall(r"\bbar(rier)?\.(?!warp)", ptx))
            assert loads and stores == ptx.count("st.global") and not barriers
            cells = (f"sm_{architecture}", source.lower(), target.lower(), loads, stores, registers(built["cubin"]))
            print("|", *(f"{cell} |" for cell in (*cells, barriers)), flush=True)


def count_a_second_call(shapes, inputs):
    """Everything that would reach the GPU."""
    states = [{name: torch.randn(shape) for name, shape in shapes.items()} for _ in range(inputs)]
    run, model, counts = emacli.load(states), {name: torch.empty(shape) for name, shape in shapes.items()}, Counter()

    def counting(owner, name, label, amount=lambda *_, **__: 1):
        original = getattr(owner, name)

        def counted(*arguments, **keywords):
            counts[label] += amount(*arguments, **keywords)
            return original(*arguments, **keywords)

        stack.enter_context(mock.patch.object(owner, name, counted))

    with mock.patch.object(devices, "choose_device", lambda *_: "cpu:0"), ExitStack() as stack:
        emacli.average(run, model, coefficients=[1 / inputs] * inputs)
        counting(program.average, "run", "launches")
        counting(program.average, "run", "spans", lambda *_, grid, **__: grid[0])
        counting(InterpreterBuilder, "create_atomic_rmw", "atomics")
        counting(torch.Tensor, "to", "uploads")
        counting(torch.Tensor, "to", "bytes", lambda tensor, *_, **__: tensor.nbytes)
        counting(devices, "wait_for", "waits")
        counting(launch, "download", "waits")
        emacli.average(run, model, coefficients=[2 / inputs, 0.5 / inputs, 0.5 / inputs] + [1 / inputs] * (inputs - 3))
    return counts


def count():
    print("\n| A second call on a loaded run | Launches | Uploads | Waits | Bytes allocated |\n" + "|---" * 5 + "|")
    for title, size, launches in (("whole vectors", 8, 1), ("with ragged ends", 7, 2)):
        counts = count_a_second_call({f"layer{n}.weight": (size, 75) for n in range(4)}, 8)
        print(f"| {title} | {counts['launches']} | {counts['uploads']} | {counts['waits']} | {counts['bytes']} |")
        assert (counts["launches"], counts["uploads"], counts["waits"]) == (launches, 1, 1)

    print("\n| Tensors laid end to end | Values in whole vectors | Atomic instructions per MB |\n" + "|---" * 3 + "|")
    for title, (shapes, inputs, size) in WORKLOADS.items():
        lengths = np.array([math.prod(shape) for shape in shapes.values()])
        addresses = np.tile((np.cumsum(lengths) - lengths) * size, (1 + inputs, 1))
        grids = launch.grids(launch.Ranges(np.arange(len(lengths)), lengths, addresses, np.full(1 + inputs, size)))
        in_vectors = grids[0].segments[program.LENGTH.value :: grids[0].columns].sum() / lengths.sum()
        atomics = sum(len(grid.spans) for grid in grids) * counts["atomics"] / counts["spans"]
        print(f"| {title} | {in_vectors:.3%} | {atomics / (lengths.sum() * size * (1 + inputs) / 1e6):.0f} |")


if __name__ == "__main__":
    {"compile": compile_for_gpus, "count": count}[sys.argv[1]]()
