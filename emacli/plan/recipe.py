"""How an output was made, as recorded in it. There is no absolute path and no time of day."""

import os
import re
from collections.abc import Iterator
from typing import Any

from emacli.base.text import shared_folders
from emacli.manifest import Clock
from emacli.plan.coefficients import Weighing
from emacli.settings.parse import Settings
from emacli.storage.urls import is_url
from emacli.version import __version__

RECIPE_FORMAT = 1


def recipes(settings: Settings, weighing: Weighing, clock: Clock) -> Iterator[dict[str, Any]]:
    """One per output, made on demand, as they can be large. Inputs are named from the folder that they share."""
    method, paths = settings.method, [input.path for input in weighing.inputs]
    parts = [re.split(r"[/\\]", path if is_url(path) else os.path.abspath(path)) for path in paths]
    shared = shared_folders(parts)
    return (
        {
            "format": RECIPE_FORMAT,
            "emacli": __version__,
            "method": method.name,
            "value": setting.value,
            "options": settings.recorded,
            "clock": clock.unit,
            "inputs": [
                {"name": "/".join(own[shared:][-3:]), "set": input.name, "step": input.step, "coefficient": coefficient}
                for own, input, coefficient in zip(parts, weighing.inputs, row.tolist(), strict=True)
            ],
        }
        for setting, row in zip(method.settings, weighing.coefficients, strict=True)
    )
