"""Steps, epochs and metrics in file names."""

import re

from emacli.formats.files import stem

_STEP = re.compile(
    r"(?<![a-z])(?:(?:global_?)?steps?|iters?|iteration|it|updates?|ba|batch(?!_?size))[-_= ]?(\d+)(k(?![a-z]))?"
    r"|(?<![\d.])(\d+)(k)?[-_ ]?(?:steps|iters)(?![a-z]|[-_= ]?\d)",
    re.ASCII,
)
_EPOCH = re.compile(r"(?<![a-z])(?:epoch|ep|e)[-_= ]?(\d+)(?![a-z]{3})", re.ASCII)
# Numbers that never count training time: metrics, settings and copies.
_OTHER = re.compile(
    r"[a-z_]+=[-+\d.e]*\d|\d+\.\d+(e-?\d+)?|\de-\d+|(?<![a-z])(v|seed|rank|fold|fp|bf|lr)[-_]?\d+| \(\d+\)", re.ASCII
)
ALIAS = re.compile(r"(?<![a-z])(last|latest|final|best)", re.I)
_COMMON_WORDS = re.compile(
    r"(global|checkpoints?|ckpt|chkpt|model|weights|snapshot|network|training|state|steps?|iters?|iteration|it"
    r"|epoch|ep|e|ba|batch|updates?|k|ema|rank|save)+"
)


def labelled_step(name: str) -> int | None:
    found = list(_STEP.finditer(stem(name).lower()))
    if not found:
        return None
    last = found[-1]
    return int(last[1] or last[3]) * (1000 if last[2] or last[4] else 1)


def labelled_epoch(name: str) -> int | None:
    found = _EPOCH.findall(_OTHER.sub(lambda m: m[0] if "epoch=" in m[0] else " ", stem(name).lower()))
    return int(found[-1]) if found else None


def bare_integers(name: str) -> list[int]:
    """The integers that no label explains."""
    rest = _OTHER.sub(" ", _EPOCH.sub(" ", _STEP.sub(" ", stem(name).lower())))
    return [int(digits) * (1000 if k else 1) for digits, k in re.findall(r"([0-9]{1,18})(k(?![a-z]))?", rest)]


def named_metric(name: str, metric: str) -> float | None:
    label = re.sub(r"[^a-z0-9]", "[-_/]?", metric.lower())
    found = re.search(rf"(?<![a-z]){label}(?:[=_ ](-?)|-|)(\d+(?:\.\d+)?(?:e[-+]?\d+)?)", stem(name).lower(), re.ASCII)
    return float((found[1] or "") + found[2]) if found else None


def run_name(name: str) -> str:
    """What is left of a name without its numbers and common words. One run's checkpoints agree on it."""
    text = re.sub(r"[a-z_]+=[-+\d.e]*\d", lambda m: m[0] if re.search("seed|lr", m[0]) else " ", stem(name).lower())
    text = re.sub(r"[a-z]+([-_](loss|acc))?[-_]?\d+\.\d+", " ", text)
    words = re.findall(r"(?<![a-z])(?:v|seed|run|fold)[-_=]?\d+(?![\d.]*$)|(?<![a-z])(?:v|seed)\d+|[^\W\d_]+", text)
    return " ".join(word for word in words if not _COMMON_WORDS.fullmatch(word))
