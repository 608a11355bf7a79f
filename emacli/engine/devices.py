"""Chooses the kernel, the number of threads and the size of their buffers."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

from emacli.base.answers import Change
from emacli.base.errors import EmacliError
from emacli.base.notes import Notes
from emacli.base.spelling import option
from emacli.engine.kernel import Halt, Kernel, Sizes
from emacli.engine.pace import cores
from emacli.engine.ranks import Team
from emacli.engine.stretch import SMALLEST_SLABS
from emacli.plan.plan import Plan
from emacli.tensors.dtypes import DType

KIB, MIB = 1 << 10, 1 << 20
HOST_MEMORY = 128 * MIB  # for all threads' buffers, unless that leaves each less than its least
LEAST_PER_THREAD = 6 * MIB
GPU_MEMORY = 512 * MIB
READS_IN_FLIGHT = 16  # where reads are slow


@dataclass(frozen=True)
class Machine:
    device: str
    cores: int
    threads: int
    extra_threads: int  # started only while reads leave the cores idle
    sizes: Sizes
    kernel: Callable[[Sizes, Halt], Kernel]
    dtypes: Collection[DType]  # that the kernel reads and writes itself
    remote: bool = False  # reads are known to be slow
    native_reads: bool = False  # the kernel reads files itself,
    native_crcs: bool = False  # and can check their CRCs


def named_device(device: str, team: Team) -> str:
    """`cpu` or `cuda:N`, for any `--device` but `auto`."""
    if device == "cpu":
        return device
    from emacli.engine.gpu import cuda

    if problem := cuda.problem_with(device):
        raise EmacliError(
            f"{option('device', device)}: {problem}. Use {option('device', 'cpu')}",
            Change("on the CPU", {"device": "cpu"}),
        )
    return device if ":" in device else cuda.default_gpu(team.local_rank)


def choose_device(plan: Plan, device: str, team: Team, notes: Notes) -> str:
    """`auto` sums where the inputs are, since moving one result costs less than moving them all."""
    chosen = next(reversed(plan.gpus), "cpu") if device == "auto" else named_device(device, team)
    if chosen != "cpu" and find_spec("triton") is None:
        notes.note(f"Triton is not installed, so the CPU did the work of {chosen}")
        return "cpu"
    return chosen


def wait_for(gpus: Iterable[str]) -> None:
    for gpu in gpus:
        from emacli.engine.gpu.cuda import synchronize

        synchronize(gpu)


def cpu_machine(plan: Plan, threads: int | None, team: Team) -> Machine:
    outputs, own_cores = plan.outputs, max(1, cores() // team.local_size)
    remote = any(table.remote for job in plan.jobs for table in job.tables)
    least = max(LEAST_PER_THREAD, outputs * 128 * KIB)
    usual = max(own_cores, READS_IN_FLIGHT) if remote else own_cores
    count = threads or (usual if least == LEAST_PER_THREAD else min(usual, HOST_MEMORY // least))
    share = max(least, HOST_MEMORY // count)

    scratch = min(2 * share // 3, 16 * MIB) if remote else min(share // 3, max(outputs, 3) * MIB)
    even = sum(job.values * job.dtype.size for job in plan.jobs) // (4 * count)  # a small job still uses every thread
    transposes = any(entry.order and entry.order[0] for entry in plan.entries)
    slab = min(16 * MIB if transposes else max(8 * MIB // outputs, 2 * MIB), even, (share - scratch) // outputs)
    if count > 2 * own_cores and not remote and not transposes:  # threads that share a core share its cache too
        slab = min(slab, SMALLEST_SLABS)
    sizes = Sizes(outputs, max(slab & -64, SMALLEST_SLABS // outputs), scratch)
    affordable = HOST_MEMORY // (outputs * sizes.slab + scratch)
    extra = 0 if threads else max(0, min(READS_IN_FLIGHT, affordable) - count)
    if all(job.coefficients is None for job in plan.jobs):  # copying needs no compiler
        return Machine("cpu", own_cores, count, extra, sizes, _no_kernel, (), remote)

    from emacli.engine.cpu.kernel import CpuKernel, supported_dtypes
    from emacli.engine.cpu.walk import library_calls

    dtypes, native_crcs = supported_dtypes(), "crc32" in library_calls()
    return Machine("cpu", own_cores, count, extra, sizes, CpuKernel, dtypes, remote, True, native_crcs)


def _no_kernel(sizes: Sizes, halt: Halt) -> Kernel:
    raise AssertionError("a plan of copies sums nothing")


def gpu_machine(plan: Plan, device: str, results_stay: bool, threads: int | None, team: Team) -> Machine:
    """Inputs from files need many threads to read them. Those in a GPU's memory need few."""
    from emacli.engine.gpu.kernel import FIXED_BYTES, GpuKernel
    from emacli.engine.gpu.launch import DTYPES

    outputs, own_cores = plan.outputs, max(1, cores() // team.local_size)
    fixed = FIXED_BYTES + 8 * outputs * max(len(job.tables) for job in plan.jobs)
    usual = 2 if plan.is_in_memory and plan.gpus else min(own_cores + 1, 8)
    count = max(1, min(threads or usual, GPU_MEMORY // (4 * fixed)))
    share = GPU_MEMORY // count - fixed
    scratch = min(32 * MIB, share // 2)
    slab = min(32 * MIB if results_stay else 8 * MIB, (share - scratch) // outputs)
    kernel = partial(GpuKernel, device=device, results_stay=results_stay)
    return Machine(device, own_cores, count, 0, Sizes(outputs, slab & -256, scratch), kernel, DTYPES)
