"""Decay schedules: the `d(t)` of `ema = d*ema + (1-d)*weights`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Warmup = tuple[str, tuple[tuple[str, float], ...]]  # a name in WARMUPS, and its settings
LOG_ZERO = -700.0  # stands in for log 0, and still subtracts to a finite number
MAX_SIGMA_REL = 12**-0.5  # the uniform mean


def _delayed(t: Floats, decay: float, after: float) -> Floats:
    return np.where(t > after, decay, 0)


def _counting(t: Floats, decay: float, after: float) -> Floats:
    updates = t - after
    return np.where(updates > 0, np.minimum(decay, (1 + updates) / (10 + np.abs(updates))), 0)


def _power(t: Floats, decay: float, after: float, gamma: float, power: float, every: float) -> Floats:
    return np.minimum(decay, 1 - (1 + np.maximum(t - after, 0) / gamma) ** -power) ** (1 / every)


def _annealing(t: Floats, decay: float, gamma: float) -> Floats:
    return np.minimum(decay, 1 - gamma / (gamma + np.maximum(t - 1, 0)))


def _exponential(t: Floats, decay: float, tau: float) -> Floats:
    return -decay * np.expm1(-t / tau)


# Each trainer's ramp, and its default settings. `after` is the last step at which the average is a plain copy.
WARMUPS: dict[str, tuple[Callable[..., Floats], dict[str, float]]] = {
    "diffusers": (_counting, {"after": 1}),
    "latent-diffusion": (_counting, {"after": 0}),
    "timm": (_power, {"after": 1, "gamma": 1, "power": 2 / 3, "every": 1}),
    "ema-pytorch": (_power, {"after": 101, "gamma": 1, "power": 2 / 3, "every": 10}),
    "mmengine": (_annealing, {"gamma": 100}),
    "ultralytics": (_exponential, {"tau": 2000}),
    "delayed": (_delayed, {"after": 1}),
}


def warmup_of(name: str, **changes: float) -> Warmup:
    return name, tuple((WARMUPS[name][1] | changes).items())


@dataclass(frozen=True)
class Schedule:
    """Either exponential, by `rate`, or a power function, by `gamma`, or as measured, `by_gap`."""

    rate: float | None = None  # -log of the decay per step, which stays exact for long half-lives
    gamma: float | None = None
    max_decay: float = 1.0
    rampup: float | None = None
    warmup: Warmup | None = None
    debiased: bool = True
    # Of a stored average:
    min_decay: float = 0.0  # once its ramp has begun
    every: int = 1  # it is updated once in so many steps, with the decay of one step,
    phase: int = 0  # at the steps that leave this remainder
    lead: int = 0  # a power function counts this many steps too many, though its first update is a copy
    by_gap: tuple[tuple[float, float], ...] = ()  # the end of each gap, and the rate up to there

    def last_update(self, t: Floats) -> Floats:
        if self.every == 1:
            return t
        return np.maximum((np.round(t) - self.phase) // self.every * self.every + self.phase, 0)

    def log_decay(self, t: Floats) -> Floats:
        """An update's decay is spread over the steps since the one before."""
        if self.every == 1:
            return self._log_of_update(t)
        step = self.last_update(np.maximum(t, 1) + self.every - 1)
        counts_updates = self.warmup and self.warmup[0] not in ("timm", "ema-pytorch", "delayed")
        return self._log_of_update(np.ceil(step / self.every) if counts_updates else step) / step.clip(1, self.every)

    def _log_of_update(self, t: Floats) -> Floats:
        with np.errstate(divide="ignore"):
            if self.by_gap:
                ends, rates = np.array(self.by_gap).T
                log = -rates[np.searchsorted(ends[:-1], t)]
            elif self.gamma is not None:
                log = (self.gamma + 1) * np.log1p(-1 / np.where(t > 1, t + self.lead, 1))
            elif self.warmup:
                decay = WARMUPS[self.warmup[0]][0](t, math.exp(-(self.rate or 0)), **dict(self.warmup[1]))
                log = np.log(np.maximum(decay, self.min_decay * (decay > 0)))
            else:
                log = np.full_like(t, -(self.rate or 0))
            if self.rampup:
                log = np.minimum(log, -math.log(2) / (self.rampup * t))
        return np.clip(log, LOG_ZERO, math.log(self.max_decay))

    @property
    def warmup_text(self) -> str:
        """As `--stored-warmup` takes it."""
        if not self.warmup:
            return "none"
        name, settings = self.warmup
        changes = [f"{key}={own:g}" for key, own in settings if key != "every" and own != WARMUPS[name][1][key]]
        return f"{name}:{','.join(changes)}".rstrip(":")

    def __str__(self) -> str:
        if self.by_gap:
            first, last = (math.exp(-self.by_gap[at][1]) for at in (0, -1))
            return f"a decay that varies, from {first:.7g} to {last:.7g}"
        parts = [f"gamma {self.gamma:.4g}" if self.rate is None else f"decay {math.exp(-self.rate):.10g}"]
        parts += [f"warm-up {self.warmup_text}"] * bool(self.warmup) + ["debiased"] * self.debiased
        return ", ".join(parts + [f"updated every {self.every} steps"] * (self.every > 1))


def stored_schedule(base: Schedule, warmup: Warmup | None, every: int | None = None) -> Schedule:
    """A stored average's updates are placed exactly, where a target's `every` only spreads them."""
    settings, phase = dict(warmup[1]) if warmup else {}, base.phase
    if warmup and "every" in settings:
        phase = 1 if warmup[0] == "ema-pytorch" else phase  # it tests its counter before it counts
        warmup, every = warmup_of(warmup[0], **settings | {"every": 1}), every or max(1, round(settings["every"]))
    return replace(base, warmup=warmup, every=every or 1, phase=phase)


def gamma_for(sigma_rel: float) -> float:
    """Invert `sigma_rel^2 = (g+1) / ((g+2)^2 (g+3))` (Karras et al., arXiv 2312.02696), on its falling branch."""
    low, high = 0.0, 1 / sigma_rel
    for _ in range(200):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if (middle + 1) / ((middle + 2) ** 2 * (middle + 3)) > sigma_rel**2 else (low, middle)
        )
    return low


def _emulating(rate: Callable[[Floats], Floats]) -> Callable[[int], Floats]:
    """WSM: weigh each checkpoint by what a learning-rate decay from 1 to 0 would lose over its interval."""
    return lambda count: -np.diff(rate(np.arange(count + 1) / count))


# Profiles that need no clock: coefficients by position, oldest first.
BY_POSITION: dict[str, Callable[[int], Floats]] = {
    "mean": lambda count: np.full(count, 1 / count),
    "linear": lambda count: np.arange(1, count + 1) / (count * (count + 1) / 2),
    "wsm-sqrt": _emulating(lambda x: 1 - np.sqrt(x)),
    "wsm-cosine": _emulating(lambda x: (1 + np.cos(np.pi * x)) / 2),
}
