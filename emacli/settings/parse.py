"""All the settings of a command that writes."""

from dataclasses import dataclass
from typing import Any

from emacli.settings.method import MODIFIERS, Method, parse_method
from emacli.settings.options import as_text
from emacli.settings.records import Given, Reading, Running, Selection, TensorRules, Writing

# The options, besides the method and the inputs, that a result depends on.
RECORDED = (
    *MODIFIERS,
    *("per", "start_step", "steps_per_epoch", "step_from", "source", "module", "frozen", "exclude", "copy", "average"),
    *("buffers", "missing", "dtype", "keys", "ema_suffix", "ema_module", "keep_prefix", "bundle"),
    *("lora", "lora_rank", "format"),
)


@dataclass(frozen=True)
class Settings:
    reading: Reading
    selection: Selection
    method: Method
    tensors: TensorRules
    writing: Writing
    running: Running
    recorded: dict[str, Any]  # as they go into a recipe

    @property
    def is_by_hand(self) -> bool:
        """Whether a list has a value for each input."""
        return bool(self.method.coefficients or self.reading.steps)

    @property
    def needs_order(self) -> bool:
        return self.method.name not in ("mean", "coefficients") or self.selection.last is not None

    @property
    def is_about_time(self) -> bool:
        """Whether the job takes its inputs for a series."""
        return self.needs_order or bool(self.selection.by_step or self.selection.best or self.reading.steps)


def parse_settings(given: Given) -> Settings:
    recorded = {name: given[name] is True or as_text(given[name]) for name in RECORDED if name in given}
    return Settings(
        reading=Reading.parse(given),
        selection=Selection.parse(given),
        method=parse_method(given),
        tensors=TensorRules.parse(given),
        writing=Writing.parse(given),
        running=Running.parse(given),
        recorded=recorded,
    )
