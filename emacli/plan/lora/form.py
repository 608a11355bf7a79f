"""The ranks and scales of a product."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from emacli.plan.lora.adapter import Adapter


@dataclass(frozen=True)
class Form:
    ranks: dict[str, int]  # by module
    scales: dict[str, float]  # that the output's loader will apply
    is_newest: bool = False  # so the newest input's config and alphas stay true
    alpha: int | None = None  # to store beside each module

    def __str__(self) -> str:
        low, high = min(self.ranks.values()), max(self.ranks.values())
        return f"rank {high}" if low == high else f"ranks {low} to {high}"


def choose_form(holders: dict[str, list[Adapter]], newest: Adapter, most: int | None) -> Form:
    """`holders` are the adapters that have each module."""
    totals = {key: sum(adapter.rank(key) for adapter in own) for key, own in holders.items()}
    ranks = {key: min(total, most or total) for key, total in totals.items()}
    if ranks == {key: newest.rank(key) for key in newest.modules}:
        scales = {key: applied_scale(newest, key) for key in ranks}
        if all(scales.values()):
            return Form(ranks, scales, is_newest=True)
    if newest.configs or not any(adapter.alphas for own in holders.values() for adapter in own):
        return Form(ranks, dict.fromkeys(ranks, 1.0))  # which is right too for a loader that finds no config
    # One alpha for all, since diffusers gives a kohya file's commonest alpha to every attention layer.
    alpha = commonest(ranks.values())
    return Form(ranks, {key: alpha / rank for key, rank in ranks.items()}, alpha=alpha)


def applied_scale(adapter: Adapter, key: str) -> float:
    """diffusers and kohya apply an adapter that records no alpha as it is."""
    scale = adapter.scale(key)
    return 1.0 if scale is None else scale


def commonest(ranks: Iterable[int]) -> int:
    return Counter(ranks).most_common(1)[0][0]
