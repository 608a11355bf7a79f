"""Offline EMAs, post-hoc averages and soups of training checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from emacli.errors import EmacliError, UsageError
from emacli.version import __version__

if TYPE_CHECKING:
    from emacli.api.average import average
    from emacli.api.extract import extract_ema
    from emacli.api.inspect import inspect
    from emacli.api.tune import tune
    from emacli.api.watch import watch
    from emacli.report.schema import Inspection, Report, Tuning

__all__ = [
    "EmacliError",
    "Inspection",
    "Report",
    "Tuning",
    "UsageError",
    "__version__",
    "average",
    "extract_ema",
    "inspect",
    "tune",
    "watch",
]

# Loaded on first use, so that each command pays only for its own imports.
_HOMES = {
    "average": "api.average",
    "extract_ema": "api.extract",
    "inspect": "api.inspect",
    "tune": "api.tune",
    "watch": "api.watch",
    **dict.fromkeys(("Inspection", "Report", "Tuning"), "report.schema"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'emacli' has no attribute '{name}'")
        return getattr(import_module(f"emacli.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
