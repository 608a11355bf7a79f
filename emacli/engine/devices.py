"""Chooses the kernel, the number of threads and the size of their buffers."""

import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from emacli.dtypes import DType
from emacli.engine.kernel import SMALLEST_SLABS, Kernel, Sizes
from emacli.errors import EmacliError, UsageError
from emacli.plan.plan import Plan

KIB, MIB = 1 << 10, 1 << 20
HOST_MEMORY = 128 * MIB  # for all threads' buffers
GPU_MEMORY = 512 * MIB
REMOTE_THREADS = 16

# What `auto` weighs. The CPU's rate is measured; the other two are estimates.
CPU_PRODUCTS_PER_SECOND = 4e10  # per core
BUS_BYTES_PER_SECOND = 1e10
CUDA_START_SECONDS = 5.0


@dataclass(frozen=True)
class Machine:
    device: str
    threads: int
    sizes: Sizes
    kernel: Callable[[], Kernel]
    dtypes: Collection[DType]  # that the kernel reads and writes itself


def check_device(device: str) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d{0,2}))?", device):
        raise UsageError(f"--device {device}: expected auto, cpu, cuda or cuda:N")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_device(plan: Plan, device: str, local_rank: int = 0) -> str:
    """The GPU only takes over the arithmetic, so `auto` asks whether that saves more than start-up and upload cost."""
    products = sum(job.values * job.coefficients.size for job in plan.jobs if job.coefficients is not None)
    saved = products / (CPU_PRODUCTS_PER_SECOND * cores()) - plan.bytes_to_read / BUS_BYTES_PER_SECOND
    if device == "cpu" or (device == "auto" and saved < CUDA_START_SECONDS):
        return "cpu"
    from emacli.engine import cuda

    problem = cuda.gpu_problem("cuda" if device == "auto" else device)
    if problem and device != "auto":
        raise EmacliError(f"--device {device}: {problem}. Use --device cpu")
    return "cpu" if problem else device if ":" in device else cuda.nth_gpu(local_rank)


def cpu_machine(plan: Plan, neighbours: int = 1) -> Machine:
    """`neighbours` counts the processes that share this machine's cores."""
    from emacli.engine.codegen import supported_dtypes
    from emacli.engine.cpu import CpuKernel

    outputs = max(1, len(plan.layouts))
    remote = any(table.remote for job in plan.jobs for table in job.tables)
    threads = REMOTE_THREADS if remote else max(1, cores() // neighbours)
    threads = max(1, min(threads, HOST_MEMORY // max(2 * SMALLEST_SLABS, outputs * 128 * KIB)))
    share = HOST_MEMORY // threads
    # Reading ahead saves passes over a sweep's sums, but otherwise only crowds the cache. And each read takes the
    # GIL, so when memory is short, longer reads beat more rows.
    rows = 1 if remote else min(outputs, 8 if share >= 32 * MIB else 2)
    block = min(8 * MIB if remote else 2 * MIB, share // (1 + rows + 3 * outputs))
    even = sum(job.values * job.dtype.size for job in plan.jobs) // (4 * threads)  # a small job still uses every thread
    transposes = any(entry.order and entry.order[0] for entry in plan.entries)
    slab = min(16 * MIB if transposes else 4 * MIB, even, (share - block * (1 + rows + outputs)) // outputs)
    sizes = Sizes(outputs, block & -64, max(slab & -64, SMALLEST_SLABS // outputs), rows)
    return Machine("cpu", threads, sizes, partial(CpuKernel, sizes), supported_dtypes())


def torch_machine(plan: Plan, device: str) -> Machine:
    """Blocks are large, to repay each launch. A thread holds two of them per output, and about 16 temporaries."""
    from emacli.engine.cuda import DTYPES, TorchKernel

    outputs, threads = max(1, len(plan.layouts)), min(4, cores() + 1)
    block = min(8 * MIB, GPU_MEMORY // threads // (2 * outputs + 16)) & -64
    sizes = Sizes(outputs, block, block, rows=3)
    return Machine(device, threads, sizes, partial(TorchKernel, sizes, device), DTYPES)
