"""Streams a plan on the device that the options and the sink ask for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from emacli.base.answers import Change
from emacli.base.errors import DeviceError
from emacli.base.notes import Notes
from emacli.base.spelling import option
from emacli.engine import devices
from emacli.engine.arithmetic import Tally
from emacli.engine.ranks import Team
from emacli.engine.sinks import Sink
from emacli.engine.stream import stream
from emacli.plan.plan import Plan
from emacli.settings.options import Progress


@dataclass(frozen=True)
class Engine:
    """How one call wants its plans run."""

    device: str
    threads: int | None
    team: Team
    notes: Notes
    progress: Progress | None

    def run(self, plan: Plan, sink: Sink) -> tuple[Tally, str]:
        """Returns what the run learned, and where it ran."""
        return self.on_a_device(plan, sink, partial(self.stream, plan, sink))

    def on_a_device(self, plan: Plan, sink: Sink, work: Callable[[str], tuple[Tally, str]]) -> tuple[Tally, str]:
        """`auto` leaves a GPU that fails before the first write."""
        try:
            return work(devices.choose_device(plan, self.device, self.team, self.notes))
        except DeviceError as failure:
            if self.device != "auto" or sink.is_touched:
                raise DeviceError(
                    f"{failure}. Use {option('device', 'cpu')}", Change("on the CPU", {"device": "cpu"})
                ) from failure
            self.notes.note(f"{failure}, so the CPU did the work")
        return work("cpu")

    def stream(self, plan: Plan, sink: Sink, device: str, earlier: Tally | None = None) -> tuple[Tally, str]:
        """`earlier` is this rank's tally of the tensors that are done already."""
        if device == "cpu" or all(job.coefficients is None for job in plan.jobs):
            machine = devices.cpu_machine(plan, self.threads, self.team)
        else:
            machine = devices.gpu_machine(plan, device, bool(sink.gpus), self.threads, self.team)
        # The threads have streams of their own, which know nothing of the caller's work.
        devices.wait_for({*plan.gpus, *sink.gpus})
        try:
            return stream(plan, sink, machine, self.team, self.progress, earlier=earlier), machine.device
        finally:
            devices.wait_for(sink.gpus)
