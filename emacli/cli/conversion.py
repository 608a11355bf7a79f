"""Lets text reach a command as it was typed.

Typer converts every parameter with pydantic, given or not, and loading that is a sixth of a small job. Nearly all of
emacli's are text, which the library parses itself. The others, and every mistake, still go to Typer.
"""

from functools import partial
from typing import Any, Literal, get_args, get_origin


def skip_needless_conversions(command: Any, context: Any) -> None:
    annotations = getattr(command.callback, "__annotations__", {})
    for parameter in command.get_params(context):
        if hasattr(parameter, "get_runtime_param"):  # an older Typer has no pydantic, and needs its conversions
            kind = next(iter(get_args(annotations.get(parameter.name))), None)  # without Typer's annotation
            parameter.process_value = partial(_process, parameter, kind)


def _process(parameter: Any, kind: Any, context: Any, value: Any) -> Any:
    if (value is None and not parameter.required) or _is_ready(value, kind):
        return value
    return type(parameter).process_value(parameter, context, value)


def _is_ready(value: Any, kind: Any) -> bool:
    if kind is str:
        return isinstance(value, str)
    if kind == list[str]:
        return isinstance(value, list | tuple) and bool(value)
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    return type(None) in get_args(kind) and _is_ready(value, get_args(kind)[0])
