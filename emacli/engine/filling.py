"""Runs a plan into a caller's tensors, as often as its coefficients change."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from emacli.base.errors import EmacliError
from emacli.engine.arithmetic import Tally
from emacli.engine.run import Engine
from emacli.engine.sinks.live import LiveSink, Targets
from emacli.engine.small import SmallJobs, is_small
from emacli.formats.live_output import LiveOutput
from emacli.plan.plan import Plan
from emacli.storage.locate import check_unchanged

if TYPE_CHECKING:  # it loads Triton
    from emacli.engine.gpu.resident import ResidentJobs


class Filler:
    """Keeps ready what lies on one GPU with its target, or is small and on the host. The rest is streamed."""

    def __init__(self, plan: Plan, targets: Targets) -> None:
        """The plan sums every input, so that a call may read any of them."""
        self._plan, self._targets = plan, targets
        self._resident: dict[str, ResidentJobs] = {}  # by device
        self._is_small = is_small(plan) and not targets.gpus
        self._small: SmallJobs | None = None

    def fill(
        self, plan: Plan, read: Sequence[int], tensors: list[torch.Tensor], output: LiveOutput, engine: Engine
    ) -> tuple[Tally, str]:
        """`plan` sums the inputs in `read`. Returns what the run learned, and the device that it ran on."""
        sink = LiveSink(self._targets, tensors)

        def work(device: str) -> tuple[Tally, str]:
            is_alone = engine.team.size == 1  # ranks add up their tallies as they stream
            if device != "cpu":
                resident = self._resident_jobs(device)
                tally = resident.run(plan, read, sink)
                if not (resident.is_all and is_alone):
                    return engine.stream(plan, sink, device, tally)
            elif self._is_small and is_alone:
                self._small = self._small or SmallJobs(self._plan, sink)
                tally = self._small.run(plan, read, sink)
            else:
                return engine.stream(plan, sink, device)
            if engine.progress:
                engine.progress(plan.bytes_to_read, plan.bytes_to_read)
            return tally, device

        with _changing(sink, tensors, output):
            result = engine.on_a_device(plan, sink, work)
            if not plan.is_in_memory:
                check_unchanged(plan.sources)
            engine.team.exchange(None)
        return result

    def _resident_jobs(self, device: str) -> "ResidentJobs":
        if device not in self._resident:
            from emacli.engine.gpu.resident import ResidentJobs

            self._resident[device] = ResidentJobs(self._plan, self._targets, device)
        return self._resident[device]


@contextmanager
def _changing(sink: LiveSink, tensors: list[torch.Tensor], output: LiveOutput) -> Iterator[None]:
    """Tell autograd that the tensors changed, and the caller if only some did."""
    try:
        yield
    except BaseException as error:
        if output.empty is not None or not (sink.is_touched or output.group):
            raise
        warning = f"{output.name} is half-written now, so load its weights again before using it"
        if not isinstance(error, EmacliError | OSError):
            error.add_note(warning)
            raise
        error.args = (f"{error}. {warning}",)
        raise error if isinstance(error, EmacliError) else EmacliError(*error.args) from None
    finally:
        if sink.is_touched:
            torch.autograd.graph.increment_version(tensors)
