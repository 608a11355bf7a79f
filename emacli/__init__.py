"""Offline EMAs, post-hoc averages and soups of training checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from emacli.base.answers import Answer
from emacli.base.errors import EmacliError, UsageError
from emacli.version import __version__

if TYPE_CHECKING:
    from emacli.averaging import average
    from emacli.extracting import extract_ema
    from emacli.inspecting.inspect import inspect
    from emacli.loading import LoadedRun, load
    from emacli.recording.recorder import Recorder
    from emacli.report.schema import Inspection, Report, Tuning
    from emacli.tuning.tune import tune
    from emacli.watching.watch import watch

__all__ = [
    "Answer",
    "EmacliError",
    "Inspection",
    "LoadedRun",
    "Recorder",
    "Report",
    "Tuning",
    "UsageError",
    "__version__",
    "average",
    "extract_ema",
    "inspect",
    "load",
    "tune",
    "watch",
]

# Loaded on first use, so that each command pays only for its own imports.
_HOMES = {
    "average": "averaging",
    "extract_ema": "extracting",
    "inspect": "inspecting.inspect",
    **dict.fromkeys(("load", "LoadedRun"), "loading"),
    "Recorder": "recording.recorder",
    "tune": "tuning.tune",
    "watch": "watching.watch",
    **dict.fromkeys(("Inspection", "Report", "Tuning"), "report.schema"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'emacli' has no attribute '{name}'")
        return getattr(import_module(f"emacli.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
