"""Builds commands, with flags made from the options that the API declares."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, get_args

import click

from emacli.base.errors import EmacliError, UsageError
from emacli.base.spelling import flag
from emacli.settings.options import (
    CLOCK,
    METHOD,
    OUTPUT,
    RUN,
    SELECT,
    STORED,
    WEIGHTS,
    Coefficients,
    Globs,
    choices,
)

GENERAL = "Options"
PANELS = (GENERAL, METHOD, SELECT, CLOCK, STORED, WEIGHTS, OUTPUT, RUN)


class Argument(click.Argument):
    def __init__(self, name: str, metavar: str, meaning: str, nargs: int = 1) -> None:
        super().__init__([name], metavar=metavar, nargs=nargs, required=True, type=click.Path(readable=False))
        self.meaning = meaning


class Option(click.Option):
    """A switch if it has no `metavar`. The help lists it under `panel`."""

    def __init__(
        self, *names: str, metavar: str = "", panel: str = GENERAL, repeatable: bool = False, **settings: Any
    ) -> None:
        if metavar:  # every value is collected, since Click would silently keep the last
            settings |= {"metavar": metavar, "multiple": True, "callback": _all_values if repeatable else _only_value}
        else:
            settings |= {"is_flag": True}
        super().__init__(names, **settings)
        self.panel = panel


def _all_values(_context: click.Context, _option: click.Parameter, values: tuple[Any, ...]) -> list[Any] | None:
    return list(values) or None


def _only_value(_context: click.Context, option: click.Parameter, values: tuple[Any, ...]) -> Any:
    if len(values) > 1:
        raise UsageError(f"{'/'.join(option.opts)} is given twice. Give it once, with commas for a list")
    return values[0] if values else None


INPUTS = Argument("inputs", "INPUT...", "Checkpoints, run folders, glob patterns or URLs.", nargs=-1)
OUTPUT_PATH = Option(
    "--output",
    "-o",
    metavar="PATH",
    help="A .safetensors or .pt file; no suffix for a model folder.",
    required=True,
    type=click.Path(readable=False),
)
JSON = Option("--json", help="Print the result as JSON.", panel=RUN)
QUIET = Option("--quiet", "-q", help="Print only warnings and errors.", panel=RUN)


def flags_of(declared: type, *only: str) -> list[Option]:
    """One flag for each option in a TypedDict. Numbers stay text: the library's errors can suggest a fix."""
    options = []
    for name, annotation in declared.__annotations__.items():
        if name in only or not only:
            kind, about = get_args(annotation)
            allowed = choices(annotation)
            option = Option(
                flag(name),
                metavar=about.metavar,
                help=about.help,
                panel=about.panel,
                repeatable=kind in (Globs | None, Coefficients | None),
                type=click.Choice(allowed) if allowed else None,
            )
            options.append(option)
    return sorted(options, key=lambda option: PANELS.index(option.panel))


class Command(click.Command):
    """Its help groups the flags, and ends with examples."""

    def __init__(
        self, run: Callable[..., None], argument: Argument, options: Sequence[Option], examples: Sequence[str]
    ) -> None:
        super().__init__(run.__name__.replace("_", "-"), callback=run, params=[argument, *options], help=run.__doc__)
        self.short_help = self.help  # or the list of commands would cut it short
        self.argument, self.options, self.examples = argument, options, examples

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Arguments"):
            formatter.write_dl([(str(self.argument.metavar), self.argument.meaning)])
        panels: dict[str, list[tuple[str, str]]] = {panel: [] for panel in PANELS}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                panels[option.panel if isinstance(option, Option) else GENERAL].append(row)
        for panel, rows in panels.items():
            if rows:
                with formatter.section(panel):
                    formatter.write_dl(rows)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            formatter.write("".join(f"  {example}\n" for example in self.examples))  # unwrapped, for copying

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except EmacliError as error:
            printing = "".join(f" {flag(name)}" for name in ("json", "quiet") if ctx.params.get(name))  # not the API's
            error.answers = tuple(replace(a, command=a.command + printing) for a in error.answers if a.command)
            raise
        except KeyboardInterrupt:
            ctx.exit(130)  # Click would exit with 1, which here means a refusal
