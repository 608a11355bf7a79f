"""Turns the method options into schedules, and refuses combinations that mean nothing."""

import math
from dataclasses import dataclass, replace

from emacli.base import limits
from emacli.base.answers import Change
from emacli.base.errors import UsageError
from emacli.base.spelling import option
from emacli.profiles.schedules import MAX_SIGMA_REL, WARMUPS, Schedule, Warmup, gamma_for, warmup_of
from emacli.settings.options import (
    PROFILES,
    STORED_OPTIONS,
    TIME_OPTIONS,
    as_text,
    numbers,
    one_number,
)
from emacli.settings.records import Given, whole_number

# Options that only modify a method, and the methods that they apply to.
MODIFIERS = {
    "warmup": ("decay", "half_life"),
    "rampup": ("half_life",),
    "stored_warmup": TIME_OPTIONS,
    "stored_every": TIME_OPTIONS,
    **dict.fromkeys(("max_decay", "no_debias", "solver", *STORED_OPTIONS), TIME_OPTIONS),
}


@dataclass(frozen=True)
class Setting:
    """One output's value of the method's option."""

    value: float | None = None
    schedule: Schedule | None = None

    @property
    def label(self) -> str:
        return "" if self.value is None else f"{self.value:.15g}"

    @property
    def as_decay(self) -> float:
        """If the value was meant as a momentum."""
        return float(f"{1 - (self.value or 0):.15g}")

    def momentum_hint(self, name: str) -> str:
        """For the option of that name, which is a decay."""
        if not self.value or self.value > 0.05:
            return ""
        return f"{option(name, self.value)} looks like a momentum; as a decay, that is {option(name, self.as_decay)}"


@dataclass(frozen=True)
class Method:
    name: str  # an option's name, a `--profile`, or `mean`
    settings: list[Setting]
    stored: list[Setting]  # for `auto`, one that has no schedule
    stored_name: str | None = None
    coefficients: tuple[float, ...] = ()
    per: str | None = None
    paper: bool = False
    start_step: int = 0
    stored_warmup: Warmup | None = None
    has_stored_warmup: bool = False  # if not, that is the target's, and the trainer's own may take its place
    stored_every: int | None = None

    @property
    def is_timed(self) -> bool:
        return self.name in TIME_OPTIONS

    def describe(self, setting: Setting) -> str:
        return f"{self.name.replace('_', '-')} {setting.label}".strip()


def parse_method(given: Given) -> Method:
    name = _one_of(given, (*TIME_OPTIONS, "profile", "coefficients")) or "mean"
    for modifier, methods in MODIFIERS.items():
        if modifier in given and name not in methods:
            raise UsageError(f"{option(modifier)} needs {' or '.join(map(option, methods))}")
    if name not in TIME_OPTIONS:
        by_hand = tuple(numbers(name, given[name])) if name == "coefficients" else ()
        if name == "profile" and (name := as_text(given[name])) not in PROFILES:
            raise UsageError(f"{option('profile', name)}: expected one of {', '.join(PROFILES)}")
        return Method(name, [Setting()], [], coefficients=by_hand)

    cap = one_number("max_decay", given.get("max_decay", 1))
    rampup = one_number("rampup", given["rampup"]) if "rampup" in given else None
    if not 0 < cap <= 1:
        raise UsageError(f"{option('max_decay', cap)}: expected a value above 0, up to 1")
    if rampup is not None and rampup <= 0:
        raise UsageError(f"{option('rampup', rampup)}: expected a positive ratio, such as 0.05")
    _one_of(given, ("warmup", "rampup"))
    base = Schedule(max_decay=cap, rampup=rampup, warmup=_warmup("warmup", given), debiased="no_debias" not in given)
    settings = _settings(name, given, base)
    if len(settings) > limits.OUTPUTS:
        raise UsageError(f"{option(name)} has {len(settings):,} values, over the limit of {limits.OUTPUTS}")

    stored_name = _one_of(given, STORED_OPTIONS)
    if "stored_warmup" in given and stored_name != "stored_decay":
        raise UsageError(f"{option('stored_warmup')} needs {option('stored_decay')}")
    if "stored_every" in given and stored_name is None:
        raise UsageError(f"{option('stored_every')} needs {' or '.join(map(option, STORED_OPTIONS))}")
    paper, start = given.get("solver") == "paper", whole_number(given, "start_step", 0) or 0
    method = Method(name, settings, [], stored_name, per=given.get("per"), paper=paper, start_step=start)
    if stored_name is None:
        return method
    if given.get("per") == "checkpoint" or given.get("source") == "raw":
        raise UsageError(
            f"{option(stored_name)} cannot be used with {option('per', 'checkpoint')} or {option('source', 'raw')}"
        )
    is_auto = stored_name == "stored_decay" and str(given[stored_name]).strip().lower() == "auto"
    return replace(
        method,
        stored=[Setting()] if is_auto else _settings(stored_name, given, Schedule(debiased=False)),
        stored_warmup=_warmup("stored_warmup" if "stored_warmup" in given else "warmup", given),
        has_stored_warmup="stored_warmup" in given,
        stored_every=whole_number(given, "stored_every", 1),
    )


def _one_of(given: Given, names: tuple[str, ...]) -> str | None:
    chosen = [name for name in names if name in given]
    if len(chosen) > 1:
        alone = [Change(f"with {option(name)} alone", dict.fromkeys(set(chosen) - {name})) for name in chosen]
        raise UsageError(f"{' and '.join(map(option, chosen))} cannot be used together", *alone)
    return chosen[0] if chosen else None


def _settings(name: str, given: Given, base: Schedule) -> list[Setting]:
    kind, settings = name.removeprefix("stored_"), []
    for value in numbers(name, given[name]):
        if kind == "decay" and 0 < value < 1:
            schedule = replace(base, rate=-math.log(value))
        elif kind == "half_life" and 1e-300 < value <= 1e20:
            schedule = replace(base, rate=math.log(2) / value)
        elif kind == "gamma" and 0 <= value <= 1e12:
            schedule = replace(base, gamma=value, warmup=None)
        elif kind == "sigma_rel" and 1e-12 < value <= MAX_SIGMA_REL:
            schedule = replace(base, gamma=gamma_for(value), warmup=None)
        else:
            expected = {
                "decay": "a value between 0 and 1, such as 0.999",
                "half_life": "a positive number of steps",
                "gamma": "a value from 0 (the uniform mean) upwards",
                "sigma_rel": "a value above 0 and below 0.2887 (the uniform mean)",
            }
            raise UsageError(f"{option(name, value)}: expected {expected[kind]}")
        settings.append(Setting(value, schedule))
    return settings


def _warmup(name: str, given: Given) -> Warmup | None:
    return parse_warmup(str(given.get(name, "none")), option(name))


def parse_warmup(text: str, where: str) -> Warmup | None:
    """`timm`, or `timm:power=0.75,after=100`."""
    name, _, changes = text.partition(":")
    name = {"ldm": "latent-diffusion", "torch-ema": "latent-diffusion"}.get(name, name)
    if name == "none":
        return None
    if name not in WARMUPS:
        raise UsageError(f"{where} {name}: expected one of {', '.join(WARMUPS)}")
    settings = dict(WARMUPS[name][1])
    for change in filter(None, changes.split(",")):
        key, _, value = change.partition("=")
        if key not in settings:
            raise UsageError(f"{where} {name} has the settings {', '.join(settings)}, not '{key}'")
        try:
            settings[key] = float(value)
        except ValueError:
            raise UsageError(f"{where}: {key} must be a number, not '{value}'") from None
        if not 0 <= settings[key] <= 1e15 or (settings[key] == 0 and key != "after"):
            raise UsageError(f"{where}: {key} must be positive")
    return warmup_of(name, **settings)
