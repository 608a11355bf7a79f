"""The one tokenizer of file names. It says what each number is, so that only counters can become steps."""

import glob
import re
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import lru_cache

from emacli.base import limits
from emacli.formats.files import WEIGHT_SUFFIX
from emacli.recognise.words import WORD, WORDS, is_average_name, split

_UNITS = {"k": 10**3, "m": 10**6, "b": 10**9}
_VALUE = r"\d{1,30}(?:\.\d{1,30})?(?:[eE][-+]?\d{1,2}(?!\d))?"
_TOKEN = re.compile(
    rf"""
    (?P<date>(?<![\d.])20[1-4]\d(?P<dash>[-_.]?)(?:0[1-9]|1[0-2])(?P=dash)(?:0[1-9]|[12]\d|3[01])
        (?:[-_+T ]?[0-2]\d(?:[-_:.]?[0-5]\d[-_:.]?[0-5]\d|[-:][0-5]\d)|\d{{4}})?(?!\d))
    | (?P<day>(?<![A-Za-z])(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[-_ ]?\d\d?(?:_\d\d-\d\d-\d\d)?(?!\d)
        | \d\d[-.]\d\d[-.]20\d\d(?!\d))
    | (?P<hash>(?<![^\W_])(?!\d+e\d+\b|(?:ba|e)\d+\b)(?=[0-9a-f]*(?:\d[a-f]+\d|[a-f]\d+[a-f]|\d[a-f]{{2}}|[a-f]{{2}}\d))
        [0-9a-f]{{7,}}(?![^\W_]))
    | (?P<copy>[ ]\(\d+\))
    | (?P<number>\d{{1,3}}(?:,\d{{3}})+(?![\d.])|\d{{1,3}}(?:_000)+(?!\d)|\d{{1,3}}(?:\.\d{{3}}){{2,}}(?!\d)
        | {_VALUE}(?:[kKmMbB](?![a-zA-Z]))? | (?<==)(?i:nan|inf)(?![a-z]))
    | (?P<word>{WORD})
    """,
    re.VERBOSE,
)
_GROUPED_STEP = re.compile(r"(steps?|iters?)([-_=]?)(\d{1,3}(?:_\d{3})+)$", re.I)
_COMMON = ("step", "epoch", "save", "filler", "model", "model_filler", "average", "newest", "best")
_UNIX_TIMES = range(1_400_000_000, 2_200_000_000)
_DIGITS = "[0-9]*"


@dataclass
class Name:
    text: str  # without its suffix
    words: list[str] = field(default_factory=list)  # less those that label a score or a setting
    step: int | None = None  # labelled as such
    epoch: float | None = None
    integers: list[int] = field(default_factory=list)  # that no label explains
    settings: list[str] = field(default_factory=list)
    tags: list[tuple[str, int]] = field(default_factory=list)  # numbers that may be settings, and where in `pattern`
    stage: int | None = None
    date: int | None = None  # only to be compared
    rank: bool = False
    stands_apart: bool = False  # it has a counter as in `net_16`, and not only as in `vgg16`
    varies: bool = False  # it has a number, a date or a hash that may differ from save to save
    pattern: str = ""  # a glob that matches the other saves of its run
    rankless: str = ""

    @property
    def is_labelled(self) -> bool:
        return self.step is not None or self.epoch is not None

    @property
    def counters(self) -> tuple[float, ...]:
        return tuple(number for number in (self.epoch, self.step, *self.integers) if number is not None)

    @property
    def is_average(self) -> bool:
        return is_average_name(self.text) or (self.has("average") and not self.has("negation"))  # as in `modelema`

    def has(self, *kinds: str) -> bool:
        return any(word in WORDS[kind] for word in self.words for kind in kinds)

    @property
    def is_alias(self) -> bool:
        return self.has("newest", "best")

    def pattern_with(self, tag: int) -> str:
        """The glob for the saves that share one of its tags."""
        text, at = self.tags[tag]
        return self.pattern[:at] + text + self.pattern[at + len(_DIGITS) :]

    @property
    def own_words(self) -> list[str]:
        return [word for word in self.words if not any(word in WORDS[kind] for kind in _COMMON)]

    @property
    def family(self) -> str:
        """What the saves of one run agree on."""
        return " ".join(self.own_words + self.settings)

    @property
    def lasting_family(self) -> list[str]:
        """The same, less what a restarted job counts up, as in `version_1`."""
        return self.own_words + [own for own in self.settings if split(own)[0] not in WORDS["resumable"]]


@lru_cache(maxsize=16384)
def read_name(file_name: str) -> Name:
    suffix = WEIGHT_SUFFIX.search(file_name) or re.search(r"\.zip$", file_name)
    text = file_name[: suffix.start()] if suffix else file_name
    name = Name(text, rankless=file_name)
    scanned = _GROUPED_STEP.sub(lambda found: found[1] + found[2] + found[3].replace("_", ","), text)
    tokens = list(_TOKEN.finditer(scanned))
    at, labels_from = 0, 0
    for index, token in enumerate(tokens):
        gap = scanned[at : token.start()]
        name.pattern += glob.escape(gap)
        varies = token.lastgroup != "word"
        if token[0].lower() in ("nan", "inf") and _is_score(_neighbour(scanned, tokens, index, -1)[0]):
            varies = _read_number(name, scanned, tokens, index, labels_from)
        elif token.lastgroup == "word":
            name.words += _parts_of(token[0].lower())
        elif token.lastgroup == "date":
            name.date = int(re.sub(r"\D", "", token[0]).ljust(14, "0"))
        elif token.lastgroup == "number":
            varies = _read_number(name, scanned, tokens, index, labels_from)
        if token.lastgroup != "word" or "-" in gap:
            labels_from = len(name.words) - (token.lastgroup == "word")
        wildcard = _DIGITS if token[0][0].isdigit() and token.lastgroup != "hash" else "*"
        name.varies |= varies
        name.pattern += wildcard if varies else glob.escape(token[0])
        at = token.end()
    name.pattern += glob.escape(scanned[at:] + file_name[len(text) :])
    return name


def on_one_scale(names: list[Name]) -> list[Name]:
    """A number is no Unix time if its like in another name of the series is none."""
    counted = {name.pattern for name in names if name.date is None}
    return [
        replace(name, date=None, integers=[*name.integers, name.date], stands_apart=True)
        if name.date and name.date in _UNIX_TIMES and name.pattern in counted
        else name
        for name in names
    ]


def _parts_of(word: str) -> list[str]:
    """`bestmodel` is two words, but `bestrq` is one."""
    for cut in range(3, len(word) - 2):
        if all(any(part in WORDS[kind] for kind in _COMMON) for part in (word[:cut], word[cut:])):
            return [word[:cut], word[cut:]]
    return [word]


def _read_number(name: Name, text: str, tokens: list[re.Match[str]], index: int, labels_from: int) -> bool:
    """Note what a number is, by the words around it. Returns whether it may differ within one run."""
    token = tokens[index]
    label, joint = _neighbour(text, tokens, index, -1)
    unit, unit_joint = _neighbour(text, tokens, index, 1)
    value = _value(token[0])
    whole = int(value) if value.is_finite() and value == value.to_integral() and value <= limits.STEP else None
    is_decimal = "." in token[0] and token[0][-1].isdigit() and token[0].count(".") == 1
    is_counted = label in WORDS["step"] or label in WORDS["epoch"]
    is_before_a_number = index + 2 < len(tokens) and tokens[index + 2].lastgroup == "number"
    labels_next = (
        is_before_a_number and _neighbour(text, tokens, index + 2, -1)[0] == unit and (unit_joint or unit == "e")
    )
    if not is_counted and not labels_next and (unit in WORDS["step"] or unit in WORDS["epoch"]):
        label = unit
    if _may_be_a_setting(label, token[0]):
        name.tags.append((token[0], len(name.pattern)))

    if label in WORDS["step"] and whole is not None and not (is_decimal and "e" not in token[0]):
        name.step, name.stands_apart = whole, True
    elif label in WORDS["epoch"] and value.is_finite():
        name.epoch, name.stands_apart = float(value), True
    elif label in WORDS["setting"]:
        name.settings.append(name.words.pop() + token[0].lower())
        return False
    elif label in WORDS["rank"]:
        name.rank, name.rankless = True, name.rankless.replace(label + joint + token[0], name.words.pop())
    elif label in WORDS["stage"] and whole is not None:
        name.stage = whole
        name.integers.append(whole)
        name.stands_apart |= bool(joint)
    elif joint == "=" and label not in WORDS["save"]:
        del name.words[labels_from:]
    elif _is_score(label) or _follows_a_metric(text, tokens, index) or is_decimal or whole is None:
        del name.words[len(name.words) - bool(label) :]
        if _is_score(label) and label not in WORDS["unimportant"]:
            _drop_qualifier(name.words)
    elif whole in _UNIX_TIMES and whole % 1000 and token[0].isdigit() and label not in WORDS["amount"]:
        name.date = whole
    else:
        name.integers.append(whole)
        name.stands_apart |= not (label and not joint) and not (unit and not unit_joint)
    return True


def _may_be_a_setting(label: str, number: str) -> bool:
    """As in `r18`, `bs32` or `7b`. Only the other names of the series can tell."""
    known = (*_COMMON, "setting", "rank", "stage", "amount", "lower_is_better", "higher_is_better", "score")
    is_unexplained = bool(label) and not any(label in WORDS[kind] for kind in known)
    is_size = number[-1].lower() in _UNITS and label not in WORDS["step"]
    return number[0].isdigit() and (is_unexplained or is_size)


def _drop_qualifier(words: list[str]) -> None:
    """The `avg` of `avg_val_loss` describes the score, and not the weights."""
    at = max((index for index, word in enumerate(words) if word not in WORDS["filler"]), default=None)
    if at is not None and words[at] in WORDS["result"] and words[at] in WORDS["other_average"]:
        del words[at]


def _neighbour(text: str, tokens: list[re.Match[str]], index: int, side: int) -> tuple[str, str]:
    """The word just before or after a token, and what joins them."""
    if not 0 <= index + side < len(tokens) or tokens[index + side].lastgroup != "word":
        return "", ""
    left, right = sorted((index, index + side))
    joint = text[tokens[left].end() : tokens[right].start()]
    word = _parts_of(tokens[index + side][0].lower())[-1 if side < 0 else 0]
    return (word, joint[:1]) if len(joint) < 2 or joint in ("=-", "_-", "--") else ("", "")


def _is_score(label: str) -> bool:
    return any(label in WORDS[kind] for kind in ("lower_is_better", "higher_is_better", "score", "unimportant"))


def _follows_a_metric(text: str, tokens: list[re.Match[str]], index: int) -> bool:
    """As 85 does in `top1_85`."""
    return index > 1 and text[tokens[index - 2].start() : tokens[index - 1].end()].lower() in WORDS["higher_is_better"]


def _value(text: str) -> Decimal:
    digits = re.sub(r"[,_]" if text.count(".") < 2 else r"\.", "", text.lower())
    unit = _UNITS.get(digits[-1])
    return Decimal(digits[:-1]) * unit if unit else Decimal(digits)


def count(text: str) -> int | None:
    """The whole number that `1,500` or `1.5k` spells."""
    return read_name(f"step_{text}").step


def varying_digits(file_names: list[str]) -> list[tuple[int, ...]]:
    """The numbers in each name, less those that all the names have. They pair two families, whatever they count."""
    numbers = [[int(digits) for digits in re.findall(r"\d{1,30}", name)] for name in file_names]
    common = set.intersection(*map(set, numbers))
    return [tuple(number for number in row if number not in common) for row in numbers]


def decimals(file_name: str) -> tuple[float, ...]:
    """The numbers below 1 in a name, one of which may be a decay."""
    return tuple(map(float, re.findall(r"(?<![\d.])0\.\d+", file_name)))


def named_metric(file_name: str, metric: str) -> float | None:
    """`loss` finds `val_loss=0.3` too, unless the name has a plain `loss` or several others."""
    label = re.sub(r"[^a-z0-9]", "[-_/]?", metric.lower())
    pattern = rf"([a-z]_|)(?<![a-z]){label}(?:[-=_ ](-?))?({_VALUE})(?![,\d]\d)"
    found = re.findall(pattern, read_name(file_name).text.lower(), re.ASCII)
    found = [match for match in found if not match[0]] or found
    return float("".join(found[0][1:])) if len(found) == 1 else None


def is_state_name(file_name: str) -> bool:
    """`optimizer_100.pt` or `rng_state.pth`, but not `opt-125m.pt`, `model_and_optim` or `sampler_head`."""
    name = read_name(file_name)
    words = [word for word in split(name.text) if word not in ("pt", "pth")]
    if "extra" in words and "state" in words:
        return True
    if name.has("training_state") and not name.has("optimizer"):
        # The last word that means anything says what the file is.
        fillers = ("step", "epoch", "save", "filler", "newest", "best", "average", "model_filler", "state_filler")
        telling = [word for word in name.words if not any(word in WORDS[kind] for kind in fillers)]
        return [word for word in telling if word not in ("pt", "pth")][-1] in WORDS["training_state"]
    is_sized = re.search(r"(?<![a-z])opt[-_]?[\d.]+[mb](?![a-z])", name.text, re.I)
    return name.has("optimizer") and not is_sized and not ("model" in words and words[-1] in ("rng", "optim"))
