"""The entry point, and the one place where errors become messages and exit codes."""

import gc
import io
import os
import signal
import sys
from importlib import import_module

import click

from emacli.base.errors import EmacliError, UsageError
from emacli.base.spelling import as_flag, spelled
from emacli.cli import average, extract_ema, inspect, tune, watch
from emacli.cli.completion import install_completion, show_completion
from emacli.cli.terminal import Styled, line
from emacli.version import __version__

COMMANDS = (average.command, inspect.command, extract_ema.command, tune.command, watch.command)


@click.group(commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, message="emacli %(version)s")
@click.option("--install-completion", is_flag=True, callback=install_completion, help="Set up tab completion.")
@click.option("--show-completion", is_flag=True, callback=show_completion, help="Print the line that sets it up.")
def app(**_: bool) -> None:
    """Average training checkpoints, find and extract their EMAs, and tune the result."""


def run(arguments: list[str]) -> None:
    """Ends in SystemExit: 0, 1 for a refusal, or 2 for bad usage."""
    if arguments[:1] == ["inspect"]:
        arguments = inspect.with_default_glob(arguments)
    try:
        with spelled(as_flag):
            app.main(arguments, prog_name="emacli", windows_expand_args=False)
    except EmacliError as error:
        line(Styled("error: ", "error"), str(error), err=True)
        for answer in error.answers:
            launcher = " (under the same launcher)" if answer.options.get("distributed") else ""
            line(Styled(f"# {answer.meaning}{launcher}", "dim"), err=True)
            line(str(answer.command), err=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except MemoryError:
        line(Styled("error: ", "error"), "out of memory", err=True)
        sys.exit(1)


def _load_numpy_without_threads() -> None:
    """Its BLAS would start a thread per core, and each spins for 0.1 s."""
    if "OPENBLAS_NUM_THREADS" not in os.environ:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        import_module("numpy")
        del os.environ["OPENBLAS_NUM_THREADS"]


def main() -> None:
    gc.set_threshold(500_000)  # start-up and describing make many objects and no garbage
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Unwind as for Ctrl-C, so that staged files are removed.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) is signal.SIG_DFL:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    try:
        if sys.argv[1:2] in (["average"], ["extract-ema"], ["watch"]):
            _load_numpy_without_threads()
        run(sys.argv[1:])
    finally:
        gc.freeze()  # spares the collection at exit
