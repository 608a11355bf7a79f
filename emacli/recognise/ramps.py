"""The ramps of EMA classes that many trainers share, known by the settings that they save."""

from collections.abc import Callable

from emacli.base import limits
from emacli.manifest import Ramp


def of_class(setting: Callable[[str], float | None]) -> Ramp | None:
    if setting("optimization_step") is not None:
        return _diffusers(setting)
    if setting("initted") is not None:
        return Ramp("ema-pytorch")
    if setting("decay") and (setting("num_updates") or 0) > 0:  # -1 or None turns the warm-up off
        return Ramp("latent-diffusion")
    return None


def _diffusers(setting: Callable[[str], float | None]) -> Ramp:
    warmup, after = setting("use_ema_warmup"), max(setting("update_after_step") or 0, 0) + 1
    gamma, power = setting("inv_gamma") or 1, setting("power") or 2 / 3
    return Ramp(
        f"timm:after={after},gamma={gamma},power={power}" if warmup else f"diffusers:after={after}",
        is_recorded=warmup is not None,
        min_decay=min(setting("min_decay") or 0, 1),
    )


def interval(steps: float | None) -> int | None:
    return int(steps) if steps and 1 <= steps <= limits.STEP else None
