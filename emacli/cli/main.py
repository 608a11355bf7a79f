"""The entry point, and the one place where errors become messages and exit codes."""

import gc
import io
import os
import signal
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from emacli.base.errors import EmacliError, UsageError
from emacli.cli.conversion import skip_needless_conversions
from emacli.cli.terminal import Styled, line
from emacli.version import __version__

COMMANDS = ("average", "inspect", "extract-ema", "tune", "watch")


class _Group(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        skip_needless_conversions(self, ctx)
        return super().parse_args(ctx, args)


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Left alone, the parser would keep the last value of a repeated flag."""
        given = [] if ctx.resilient_parsing else self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            if isinstance(option, TyperOption) and not (option.multiple or option.is_flag) and given.count(option) > 1:
                raise UsageError(f"{'/'.join(option.opts)} is given twice. Give it once, with commas for a list")
        skip_needless_conversions(self, ctx)
        return super().parse_args(ctx, args)


def _show_version(asked: bool) -> None:
    if asked:
        line(f"emacli {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Average training checkpoints, find and extract their EMAs, and tune the result."""


def build_app(only: str | None = None) -> typer.Typer:
    """Building a command's flags takes time, so a run builds only its own."""
    app = typer.Typer(
        no_args_is_help=True, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
    )
    app.callback(cls=_Group)(_root)
    for name in [only] if only in COMMANDS else COMMANDS:
        module = import_module(f"emacli.cli.{name.replace('-', '_')}")
        app.command(name, cls=_Command, epilog=module.EXAMPLES)(module.command)
    return app


def run(arguments: list[str]) -> None:
    """Ends in SystemExit: 0, 1 for a refusal, or 2 for bad usage."""
    if arguments[:1] == ["inspect"]:
        arguments = import_module("emacli.cli.inspect").with_default_glob(arguments)
    try:
        build_app(arguments[0] if arguments else None)(arguments, prog_name="emacli", windows_expand_args=False)
    except EmacliError as error:
        line(Styled("error: ", "error"), error.with_flags, err=True)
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
