"""Decay schedules: the `d(t)` of `ema = d*ema + (1-d)*weights`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
LOG_ZERO = -700.0  # stands in for log 0, and still subtracts to a finite number
MAX_SIGMA_REL = 12**-0.5  # the uniform mean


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
}


@dataclass(frozen=True)
class Schedule:
    """Either exponential, by `rate`, or a power function, by `gamma`."""

    rate: float | None = None  # -log of the decay per step, which stays exact for long half-lives
    gamma: float | None = None
    max_decay: float = 1.0
    rampup: float | None = None
    warmup: tuple[str, tuple[tuple[str, float], ...]] | None = None
    debiased: bool = True

    def log_decay(self, t: Floats) -> Floats:
        with np.errstate(divide="ignore"):
            if self.gamma is not None:
                log = (self.gamma + 1) * np.log1p(-1 / np.maximum(t, 1))
            elif self.warmup:
                log = np.log(WARMUPS[self.warmup[0]][0](t, math.exp(-(self.rate or 0)), **dict(self.warmup[1])))
            else:
                log = np.full_like(t, -(self.rate or 0))
            if self.rampup:
                log = np.minimum(log, -math.log(2) / (self.rampup * t))
        return np.clip(log, LOG_ZERO, math.log(self.max_decay))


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
