"""Reads a stored EMA's keys: which are its settings, and which raw weight each of the others is the average of."""

import re
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from emacli.base import limits
from emacli.base.spelling import option
from emacli.base.text import listing
from emacli.manifest import Ramp, WeightSet
from emacli.recognise import words
from emacli.recognise.state_dicts import Tensors, below, is_running_statistic
from emacli.recognise.words import WORDS
from emacli.tensors.names import BATCH_NORM, mentions, unwrapped
from emacli.tensors.records import number

Names = dict[str, str]  # from a raw weight's name to the EMA's key for it

_SETTINGS = frozenset({"decay", *WORDS["average_counter"]})
_SUFFIXED = re.compile(r"(.+)_ema\d*")
_DOTS = (".", "", "_", "-", "__", "/")  # a buffer's name may hold no dot, so EMA classes put these in its place


class NoMatchError(Exception):
    """An EMA's tensors cannot be named with certainty. The message says why."""


@dataclass(frozen=True, eq=False)
class StoredEma:
    """An average as a save holds it, without the raw weights that it does not track."""

    location: str
    tensors: Tensors  # by the network's names, once they are known
    keys: Names  # the same names, to those in the file
    settings: dict[str, Any] = field(default_factory=dict)  # its decay and counters
    rank: float = 1  # 1 for `ema`, 2 for `ema2`
    network: WeightSet | None = None  # that it is the average of
    twins: frozenset[str] = frozenset()  # the top-level modules that it shadows by name
    problem: str | None = None
    displaces: frozenset[str] = frozenset()  # tensors of its network that are averages without a raw twin

    def setting(self, *names: str) -> float | None:
        return next((value for name in names if (value := number(self.settings.get(name))) is not None), None)

    def renamed(self, names: Names) -> "StoredEma":
        tensors = {name: self.tensors[key] for name, key in names.items()}
        return replace(self, tensors=tensors, keys={name: self.keys[key] for name, key in names.items()})

    @property
    def has_lost_its_dots(self) -> bool:
        """Whether the names look like latent-diffusion's."""
        names = self.tensors
        return not any("." in name for name in names) and any(re.search(r"[^_](weight|bias)$", n) for n in names)


def read_ema(location: str, tensors: Tensors, prefix: str, rank: float, raw_names: Container[str]) -> StoredEma:
    """Set apart an EMA class's counters, its wrappers and its reference to the live model."""
    settings = {name: tensors[name] for name in _SETTINGS & tensors.keys() if name not in raw_names}
    keys = [key for key in tensors if key not in settings]
    shadows = [key for key in keys if key.partition(".")[0] not in WORDS["live"]]
    if shadows and all(words.is_shadow_name(key.partition(".")[0]) for key in shadows):
        keys = shadows
    names = unwrapped(keys, [f"{wrapper}." for wrapper in WORDS["inner_wrapper"]])
    ema = StoredEma(location, tensors, {key: prefix + key for key in keys}, settings, rank)
    return ema.renamed(dict(zip(names, keys, strict=True)))


def ramp_of_class(setting: Callable[[str], float | None]) -> Ramp | None:
    """The warm-up of an EMA class that many trainers share, known by the settings that it saves."""
    if setting("optimization_step") is not None:  # diffusers
        warmup, after = setting("use_ema_warmup"), max(setting("update_after_step") or 0, 0) + 1
        gamma, power = setting("inv_gamma") or 1, setting("power") or 2 / 3
        return Ramp(
            f"timm:after={after},gamma={gamma},power={power}" if warmup else f"diffusers:after={after}",
            is_recorded=warmup is not None,
            min_decay=min(setting("min_decay") or 0, 1),
        )
    if setting("initted") is not None:
        return Ramp("ema-pytorch")
    if setting("decay") and (setting("num_updates") or 0) > 0:  # -1 or None turns the warm-up off
        return Ramp("latent-diffusion")
    return None


def interval(steps: float | None) -> int | None:
    """The steps between two updates, if a saved setting can be that."""
    return int(steps) if steps and 1 <= steps <= limits.STEP else None


# An EMA in an entry of its own


def paired(ema: StoredEma, likeliest: WeightSet | None, others: list[WeightSet], modules: Sequence[str]) -> StoredEma:
    """With the network that it mirrors, and under that network's names. It may be of one of the `modules` only."""
    for networks in ([likeliest] if likeliest else [], others):
        fits = [(network, names) for network in networks if (names := _names_in(network, ema, modules))]
        if len(fits) == 1:
            network, names = fits[0]
            return replace(ema.renamed(names), network=network)
    raw = likeliest.tensors if likeliest else {}
    shared = raw.keys() & ema.tensors.keys()
    if likeliest and any(raw[name].shape != ema.tensors[name].shape for name in shared):
        raise NoMatchError(f"its shapes differ from those in {likeliest.location}")
    if not shared and (likeliest or (not others and ema.settings.get("decay") and ema.has_lost_its_dots)):
        verbatim = option("source", f".{ema.location}")
        raise NoMatchError(f"its names match no raw weights. {verbatim} takes it as it is stored")
    return ema


def _names_in(network: WeightSet, ema: StoredEma, modules: Sequence[str]) -> Names | None:
    raw = network.tensors
    if names := _match_under(["", *modules], ema.tensors, raw) or _match_anywhere(ema.tensors, raw):
        return names
    # An EMA class may hold its copy of the model under any attribute.
    attributes = {key.partition(".")[0] for key in ema.tensors}
    inner = {key.partition(".")[2]: key for key in ema.tensors}
    return inner if len(attributes) == 1 and inner.keys() <= raw.keys() else None


def _match_under(prefixes: Sequence[str], ema: Tensors, raw: Tensors) -> Names | None:
    """Names under the first prefix that fits. They are mapped forwards, since dropping dots cannot be undone."""
    for prefix in prefixes:
        module = below(raw, prefix)
        for dot in _DOTS:
            names = {
                prefix + name: key
                for name, tensor in module.items()
                if (key := name.replace(".", dot)) in ema and ema[key].shape == tensor.shape
            }
            if len(set(names.values())) == len(ema):
                if len(names) > len(ema):
                    raise NoMatchError("several raw names become the same name once their dots are gone")
                return names
    return None


def _match_anywhere(ema: Tensors, raw: Tensors) -> Names | None:
    """Names under whichever one submodule fits."""
    longest = max(ema, key=len)
    prefixes = {
        name[: cut.end()]
        for dot in _DOTS
        for name in raw
        if name.replace(".", dot).endswith(longest)
        for cut in re.finditer(r"\.", name)
        if name[cut.end() :].replace(".", dot) == longest
    }
    fits = {prefix: names for prefix in sorted(prefixes) if (names := _match_under([prefix], ema, raw))}
    if len(fits) > 1:
        raise NoMatchError(
            f"its names fit several submodules equally ({listing(fits)}). "
            f"A leading dot in {option('source')} takes it as stored"
        )
    return next(iter(fits.values()), None)


# An EMA among the raw weights, in one state dict


def split_off_emas(network: WeightSet) -> tuple[WeightSet, list[StoredEma]]:
    """The raw weights, and the averages that lay among them.

    Real layers are called `ema` too, so a name counts only where its tensors mirror raw ones, or where it is a
    top-level `X_ema` with no `X` at all. That last kind stays among the raw weights too, unless there are no others.
    """
    if not mentions(network.tensors, *WORDS["average"], *WORDS["other_average"], any_case=True):
        return network, []
    base = network.location + "." if network.path else ""
    modules = _by_ema_module(network.tensors)
    raw = modules.pop("", {})
    emas: list[StoredEma] = []
    orphans: list[StoredEma] = []  # whose raw twins an export has dropped
    # A real `ema` comes before its twin `ema_ema`, and what may be a statistic after what shows this to be an export.
    for prefix in sorted(modules, key=lambda prefix: (words.has(prefix, "statistic"), prefix.count("ema"))):
        ema = _module_as_ema(base, prefix, modules[prefix], raw, is_export=bool(orphans) or not raw)
        if ema is None:
            raw |= {prefix + name: tensor for name, tensor in modules[prefix].items()}
            continue
        if prefix == "ema_model." and "initted" in raw:  # ema-pytorch keeps its counters one level up
            counters = {name: raw.pop(name) for name in ("initted", "step") if name in raw}
            ema = replace(ema, settings=ema.settings | counters)
        if ema.tensors:
            emas.append(ema)
            orphans += [ema] if not ema.problem and ema.tensors.keys().isdisjoint(raw) else []
    leaves = _tensors_as_emas(base, raw, is_export=bool(orphans))
    orphans += [ema for ema in leaves if ema.tensors.keys().isdisjoint(raw)]
    kept = raw.keys() - {key for ema in leaves for key in ema.keys.values()}
    displaced = frozenset(key for ema in orphans for key in ema.keys.values() if kept)
    network = replace(network, tensors={n: t for n, t in network.tensors.items() if n in kept or n in displaced})
    emas = merged(emas + leaves)
    online = below(network.tensors, "online_model.")
    if emas and online and len(online) == len(network.tensors):  # the whole is ema-pytorch's wrapper
        emas = [ema.renamed({name.removeprefix("online_model."): name for name in ema.tensors}) for ema in emas]
        network = replace(network, location=f"{base}online_model.*", tensors=online)
    return network, [replace(ema, network=network, displaces=displaced) for ema in emas]


def merged(parts: list[StoredEma]) -> list[StoredEma]:
    """`unet_ema` and `text_ema` are one average; `unet_ema2` is another."""
    emas: list[StoredEma] = []
    for part in parts:
        for index, whole in enumerate(emas):
            if (whole.rank, whole.network) == (part.rank, part.network) and not whole.tensors.keys() & part.tensors:
                emas[index] = replace(
                    whole,
                    location=", ".join(dict.fromkeys([*whole.location.split(", "), part.location])),
                    tensors=whole.tensors | part.tensors,
                    keys=whole.keys | part.keys,
                    settings=part.settings | whole.settings,
                    twins=whole.twins | part.twins,
                    problem=whole.problem or part.problem,
                )
                break
        else:
            emas.append(part)
    return emas


def _by_ema_module(tensors: Tensors) -> dict[str, Tensors]:
    """By the prefix of the outermost module that is named as an average. For all other tensors that is empty."""
    found: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        modules = name.split(".")[:-1]
        depth = next((i for i, module in enumerate(modules, 1) if words.is_average_name(module)), 0)
        prefix = ".".join(modules[:depth]) + "." if depth else ""
        found.setdefault(prefix, {})[name[len(prefix) :]] = tensor
    return found


def _module_as_ema(base: str, prefix: str, tensors: Tensors, raw: Tensors, is_export: bool) -> StoredEma | None:
    """None if a module that is named as an average is a real layer, or a statistic."""
    parent, _, module = prefix[:-1].rpartition(".")
    is_top, is_bare = not parent, not words.twin_name(module)  # a bare name is `ema`, as against `unet_ema`
    twin = ".".join(filter(None, [parent, words.twin_name(module)])) + "."
    twin_tensors = {} if is_bare else below(raw, twin)
    ema = read_ema(f"{base}{prefix}*", tensors, prefix, words.average_rank(module), twin_tensors)
    if not twin_tensors and not is_export and is_running_statistic(module, ema.tensors, raw):
        return None
    if not ema.tensors:  # only counters: the shadows were pruned away
        return ema if is_top and not is_bare else None

    is_orphan = not twin_tensors and bool(_SUFFIXED.fullmatch(module))
    prefixes = [twin] if twin_tensors else []
    if is_top:
        prefixes += ["online_model.", "", "model.", "net."] if is_bare else ["online_model.", ""]
    try:
        names = _match_under(prefixes, ema.tensors, raw)
        if not names and is_top and not is_orphan:
            names = _match_anywhere(ema.tensors, raw)
            names = names if names and (ema.settings or _covers_its_module(names, raw)) else None
    except NoMatchError as reason:
        return replace(ema, problem=str(reason)) if not is_bare or ema.settings else None
    under_twin = {twin + key: key for key in ema.tensors}
    if names or twin_tensors.keys() & ema.tensors.keys():
        ema = ema.renamed(names or under_twin)
        return replace(ema, twins=frozenset([twin[:-1]])) if twin_tensors and is_top else ema

    # It mirrors nothing, so only its name or an EMA class's counters can give it away.
    is_alone = is_orphan or (module == "ema_model" and not twin_tensors)
    counters = {"num_updates", "n_averaged", "initted", *([] if is_bare else ["decay"])}
    if not is_top or not (is_alone or counters & ema.settings.keys()):
        return None
    if not is_alone or ema.has_lost_its_dots:
        ema = replace(ema, problem="its names match none of the raw weights, from which they must be recovered")
    return ema if is_alone and not is_orphan else ema.renamed(under_twin)


def _covers_its_module(names: Names, raw: Tensors) -> bool:
    """A real layer called `ema` may fit some module by chance, but hardly most of a module with several layers."""
    module = next(iter(names)).partition(".")[0] + "."
    trained = [name for name in below(raw, module) if not name.endswith(BATCH_NORM)]
    return 2 * len(names) > len(trained) and bool(set(names.values()) - {"weight", "bias"})


def _tensors_as_emas(base: str, raw: Tensors, is_export: bool) -> list[StoredEma]:
    """Averages that are top-level tensors: `w_ema` beside `w`, and mmcv's `ema_a_b` beside `a.b`."""
    leaves = [key for key in raw if "." not in key]
    suffixed = {key: match[1] for key in leaves if (match := _SUFFIXED.fullmatch(key))}
    is_export = is_export or len(suffixed) == len(raw)
    emas = []
    for key, name in suffixed.items():
        if raw[name].shape == raw[key].shape if name in raw else is_export:
            location, rank = f"{base}*{key.removeprefix(name)}", words.average_rank(key)
            emas.append(StoredEma(location, {name: raw[key]}, {name: key}, rank=rank, twins=frozenset([name])))
    if any(key.startswith("ema_") for key in leaves):
        names = {name: "ema_" + name.replace(".", "_") for name in raw}
        names = {name: key for name, key in names.items() if key in raw and raw[key].shape == raw[name].shape}
        # A quantizer's `ema_embedding` beside `embedding` is one buffer among others.
        is_plausible = any("." in name for name in names) or 2 * len(names) == len(raw)
        if is_plausible and len(set(names.values()) - suffixed.keys()) == len(names):
            emas.append(StoredEma(f"{base}ema_*", {name: raw[key] for name, key in names.items()}, names))
    return emas
