"""Makes a command's flags from the options that the API declares."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar, get_args

import typer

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
    flag,
)

Command = TypeVar("Command", bound=Callable[..., None])
NO_VALUE = " "  # or Typer shows <bool> beside every switch
PANELS = (METHOD, SELECT, CLOCK, STORED, WEIGHTS, OUTPUT, RUN)

Inputs = Annotated[
    list[str],
    typer.Argument(metavar="INPUT", help="Checkpoints, run folders, glob patterns or URLs.", show_default=False),
]
Output = Annotated[
    str,
    typer.Option(
        "--output",
        "-o",
        metavar="PATH",
        help="A .safetensors or .pt file; no suffix for a model folder.",
        show_default=False,
    ),
]
Json = Annotated[bool, typer.Option("--json", metavar=NO_VALUE, help="Print the result as JSON.", rich_help_panel=RUN)]
Quiet = Annotated[
    bool, typer.Option("--quiet", "-q", metavar=NO_VALUE, help="Print only warnings and errors.", rich_help_panel=RUN)
]


def with_options(declared: type, *only: str) -> Callable[[Command], Command]:
    """Give a command that takes `**options` one flag for each option in a TypedDict."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p.replace(kind=p.KEYWORD_ONLY) for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        options = sorted(declared.__annotations__.items(), key=lambda item: PANELS.index(get_args(item[1])[1].panel))
        made = [_parameter(name, annotation) for name, annotation in options if not only or name in only]
        first = [p for p in own if p.name not in ("json", "quiet")]
        parameters = first + made + [p for p in own if p not in first]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    kind, about = get_args(annotation)
    # Numbers stay text: the library parses them, since its errors can quote the value and suggest a fix.
    typed: Any = str | None
    if kind is bool:
        typed = bool
    elif kind in (Globs | None, Coefficients | None):
        typed = list[str] | None
    elif choices(annotation):
        typed = Literal[choices(annotation)] | None
    option = typer.Option(
        flag(name), metavar=about.metavar or NO_VALUE, help=about.help, rich_help_panel=about.panel, show_default=False
    )
    default = False if kind is bool else None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[typed, option])


def examples(*lines: str) -> str:
    return "Examples:\n\n" + "\n\n".join(f"  {line}" for line in lines)
