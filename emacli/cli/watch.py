from typing import Any

import emacli
from emacli.base.text import counted
from emacli.cli.flags import JSON, OUTPUT_PATH, QUIET, Argument, Command, Option, flags_of
from emacli.cli.terminal import Styled, line, print_json, progress_bar
from emacli.report.schema import Report
from emacli.settings.options import WatchOptions
from emacli.storage.urls import public

EXAMPLES = (
    "emacli watch runs/my-run --decay 0.9999 -o ema.safetensors",
    "emacli watch runs/my-run --sigma-rel 0.1 --once -o averaged",
    "emacli watch out --decay 0.999,0.9999 --bundle -o 'ema-{}/ckpt.pt'",
)
FOLDER = Argument("run", "RUN", "The folder that the trainer saves into.")
ONCE = Option("--once", help="Catch up and exit, as for cron or an after-save hook.")
INTERVAL = Option(
    "--interval", metavar="SECONDS", help="Time between looks at the folder. Default 2.", type=float, default=[2.0]
)


def watch(run: str, output: str, once: bool, interval: float, json: bool, quiet: bool, **options: Any) -> None:
    """Follow a live run, folding in each checkpoint before it is deleted."""
    said: set[str] = set()

    def updated(report: Report) -> None:
        if json:
            print_json(report)
        elif not quiet:
            summary = f": {counted(len(report.inputs), 'checkpoint')}, up to {report.inputs[-1].step:,}"
            line(Styled("Wrote ", "good"), Styled(report.outputs[0].path, "bold"), summary)
        for note in (note for note in report.notes if note not in said and not quiet):
            line(Styled("note: ", "dim"), note, err=True)
        said.update(report.notes)

    def warn(problem: str) -> None:
        line(Styled("warning: ", "warning"), problem, err=True)

    if not once and not quiet:
        line(f"Watching {public(run)}. Ctrl-C stops, and loses nothing.", err=True)
    with progress_bar(quiet) as progress:
        latest = emacli.watch(
            run,
            output,
            once=once,
            interval=interval,
            on_update=updated,
            on_problem=warn,
            progress=progress,
            **options,
        )
    if latest is None and not quiet:
        line("No new checkpoint.", err=True)


command = Command(watch, FOLDER, [OUTPUT_PATH, ONCE, INTERVAL, *flags_of(WatchOptions), JSON, QUIET], EXAMPLES)
