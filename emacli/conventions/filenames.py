"""Steps, epochs and metrics in file names."""

import re

from emacli.formats.files import stem

ALIAS = re.compile(r"(?<![a-z])(last|latest|final|best)", re.I)

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
# 1500, 1_500 or 1.5k
_COUNT = r"(\d{1,18}(?:\.\d+)?[kmb](?![a-z])|\d{1,3}(?:[_,]000)+(?!\d)|\d{1,18})"
_STEP = re.compile(
    r"(?<![a-z])(?:(?:global_?)?steps?|iters?|iteration|it|updates?|ba|batch(?!_?size))[-_= ]?"
    rf"(\d{{1,3}}(?:_\d{{3}})+$|{_COUNT[1:]}|(?<![\d.]){_COUNT}[-_ ]?(?:steps|iters)(?![a-z]|[-_= ]?\d)",
    re.ASCII,
)
_EPOCH = re.compile(
    r"(?<![a-z])(?<!\de-)(?:epoch|ep|(?<!\d)e)[-_= ]?(\d{1,9}(?:\.\d{1,2}(?!\d))?)"
    r"|(?<![\d.])(\d{1,9})epochs?(?![-_=]?\d)",
    re.ASCII,
)
_VALUE = r"\d+(?:\.\d+)?(?:e-?\d+)?"
# Numbers that tell runs apart, and numbers that tell nothing: metrics, other settings and copies.
_RUN_SETTING = re.compile(rf"(?<![a-z])(?:(?:v|exp|run|trial|fold)=?|(?:seed|lr|wd|version)[-_=]?){_VALUE}", re.ASCII)
_NOISE = re.compile(
    rf"[a-z_][a-z_\d]*=[-+]?{_VALUE}|(?<![a-z])(?:loss|acc|top[15]|f1|wer|fid|rank|tp|fp|bf|bs)(?![a-z])[-_]?(?:{_VALUE})?"
    r"|\d+\.\d+(?![\dkmb]*[kmb](?![a-z]))(?:e-?\d+)?|\de-\d+| \(\d+\)",
    re.ASCII,
)
_COMMON_WORDS = re.compile(
    r"(global|checkpoints?|ckpt|chkpt|model|weights|snapshot|network|training|state|steps?|iters?|iteration|it|epoch"
    r"|ep|e|ba|batch|updates?|[kmb]|ema|save|val|train|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)+"
)


def _text(name: str) -> str:
    return stem(name).lower()


def _count(text: str) -> int:
    digits = re.sub("[_,]", "", text.rstrip("kmb"))
    unit = _UNITS.get(text[-1], 1)
    return round(float(digits) * unit) if "." in digits else int(digits) * unit


def labelled_step(name: str) -> int | None:
    found = _STEP.findall(_text(name))
    return _count("".join(found[-1])) if found else None


def labelled_epoch(name: str) -> float | None:
    found = _EPOCH.findall(_text(name))
    return float("".join(found[-1])) if found else None


def _unlabelled(name: str) -> str:
    return _EPOCH.sub(" ", _STEP.sub(" ", _text(name)))


def bare_integers(name: str) -> list[int]:
    """The integers that no label explains."""
    rest = _NOISE.sub(" ", _RUN_SETTING.sub(" ", _unlabelled(name)))
    return [_count(text) for text in re.findall(_COUNT, rest, re.ASCII)]


def named_metric(name: str, metric: str) -> float | None:
    """`loss` finds `val_loss=0.3` too, unless the name has a plain `loss` or several others."""
    label = re.sub(r"[^a-z0-9]", "[-_/]?", metric.lower())
    found = re.findall(rf"([a-z]_|)(?<![a-z]){label}(?:[=_ ](-?)|-|)({_VALUE})", _text(name), re.ASCII)
    found = [match for match in found if not match[0]] or found
    return float("".join(found[0][1:])) if len(found) == 1 else None


def run_name(name: str) -> str:
    """What is left of a name without its counters and common words. One run's checkpoints agree on it."""
    text = _unlabelled(name)
    rest = re.sub(r"[a-z]+[-_]?\d+\.\d+", " ", _NOISE.sub(" ", _RUN_SETTING.sub(" ", text)))
    words = [word for word in re.findall(r"[^\W\d_]+", rest) if not _COMMON_WORDS.fullmatch(word)]
    return " ".join(words + _RUN_SETTING.findall(text))


def has_counter(name: str) -> bool:
    """Whether a number stands apart in the name, as in `net_16` and not in `vgg16`."""
    return _unlabelled(name) != _text(name) or re.search(r"(?<![a-z\d])\d+[kmb]?(?![a-z\d])", _text(name)) is not None
