"""The vocabulary, and what it says about the name of a key."""

import re
import tomllib
from functools import lru_cache
from pathlib import Path

WORDS: dict[str, dict[str, str]] = tomllib.loads(Path(__file__).with_name("vocabulary.toml").read_text("utf-8"))
WORD = r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+"

_MARK = re.compile(r"(?:(?<![A-Za-z])(?:emas?|swa|EMA|SWA)|Ema|(?<=[a-z])EMA)(\d*)(?![a-z])")


@lru_cache(maxsize=8192)
def split(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in re.findall(WORD, name))


def has(name: object, *kinds: str) -> bool:
    """Whether any word of a name is of one of these kinds."""
    return any(word in WORDS[kind] for word in split(str(name)) for kind in kinds)


def only(name: object, *kinds: str) -> bool:
    """Whether every word of a name is of one of these kinds."""
    return all(any(word in WORDS[kind] for kind in kinds) for word in split(str(name)))


def is_model_name(name: object) -> bool:
    """`model` or `net_state_dict`, but not `model_1`."""
    return has(name, "model") and only(name, "model", "model_filler") and not str(name)[-1].isdigit()


@lru_cache(maxsize=8192)
def is_average_name(name: str) -> bool:
    if has(name, "negation"):
        return False
    other = has(name, "other_average") and has(name, "model") and only(name, "other_average", "model", "model_filler")
    return other or has(name, "average")


def is_shadow_name(name: str) -> bool:
    """Whether an EMA class may keep its average under this attribute."""
    return name == "shadow" or is_average_name(name)


def is_familiar_average(name: str) -> bool:
    """`model_ema` can only be an average of weights. `fisher_ema` needs more evidence."""
    return is_average_name(name) and only(name, "average", "other_average", "model", "model_filler", "stale", "stash")


def average_rank(name: str) -> float:
    """2 for `unet_ema2`, and 1 for `unet_ema` or `ema999`. Another kind of average comes after a plain EMA."""
    mark = _MARK.search(name)
    if not mark or "swa" in mark[0].lower() or has(name, "stale", "stash"):
        return 1.5
    return max(1, int(mark[1])) if len(mark[1]) == 1 else 1


def twin_name(name: str) -> str:
    """`unet` for `unet_ema` or `ema_unet`; empty for a bare `ema`."""
    marks = list(_MARK.finditer(name))
    if not marks:
        return name
    before, after = name[: marks[-1].start()], name[marks[-1].end() :]
    return re.sub("[-_.]$", "", before) + after if before else re.sub("^[-_]", "", after)


def direction(metric: str) -> bool | None:
    """Whether lower is better, if the name says."""
    words = {*split(metric), *re.findall(r"[a-z]+\d*", metric.lower())}
    lower, higher = (not words.isdisjoint(WORDS[kind]) for kind in ("lower_is_better", "higher_is_better"))
    return None if lower == higher or "neg" in metric else lower
