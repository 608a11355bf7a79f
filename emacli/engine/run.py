"""Streams a plan on the device that the options and the sink ask for."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from emacli.base.errors import DeviceError
from emacli.base.notes import Notes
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

    def run(self, plan: Plan, sink: Sink, is_untouched: Callable[[], bool] = lambda: False) -> tuple[Tally, str]:
        """Returns what the run learned, and where it ran. `auto` leaves a GPU that fails before the first write."""
        machine = devices.choose_machine(plan, self.device, sink.device, self.threads, self.team, self.notes)
        try:
            return stream(plan, sink, machine, self.team, self.progress), machine.device
        except DeviceError as failure:
            if self.device != "auto" or not is_untouched():
                raise DeviceError(f"{failure}. Use --device cpu") from failure
            self.notes.note(f"{failure}, so the CPU did the work")
        finally:
            if machine.device.startswith("cuda"):
                from emacli.engine.gpu.cuda import release_memory

                with suppress(RuntimeError):
                    release_memory(machine.device)
        return stream(plan, sink, devices.cpu_machine(plan, self.threads, self.team), self.team, self.progress), "cpu"
