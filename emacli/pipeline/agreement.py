"""Makes all ranks weigh alike, whatever their CPUs."""

import hashlib
from dataclasses import replace

from emacli.engine.ranks import Team
from emacli.plan.coefficients import Weighing
from emacli.settings.parse import Settings
from emacli.version import __version__


def agreed_weighing(team: Team, weighing: Weighing, settings: Settings) -> Weighing:
    """The first rank's, once it is clear that all were asked for the same.

    NumPy and BLAS round differently on each kind of CPU. That moves the last bits of the coefficients, and with them
    the recipe's length and which inputs are negligible. It can also tip a measured profile.
    """
    if team.size == 1:
        return weighing
    team.agree(lambda: _request(weighing, settings))
    first = team.from_first(lambda: replace(weighing, inputs=[], fits=None))  # the fits only go into the report
    return replace(first, inputs=weighing.inputs, fits=weighing.fits)


def _request(weighing: Weighing, settings: Settings) -> str:
    """A digest of what was typed and found, with nothing in it that was computed in floating point."""
    method, writing = settings.method, replace(settings.writing, force=False, report=None)
    options = (settings.recorded, settings.reading, writing, method.name, method.coefficients)
    values = [setting.label for setting in method.settings]
    inputs = [(input.path, input.name, input.step) for input in weighing.inputs]
    return hashlib.sha256(repr((__version__, options, values, inputs)).encode()).hexdigest()
