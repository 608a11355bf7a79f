"""What the trainer that wrote a save adds to the general rules."""

from dataclasses import dataclass, field
from typing import Any, Literal

from emacli.base.answers import Change
from emacli.base.errors import NoWeightsError, UndecidedError, UsageError
from emacli.base.spelling import option
from emacli.base.text import listing
from emacli.manifest import Ramp
from emacli.recognise.catalogue import SWITCHES, Catalogue, Trainer, built_in
from emacli.recognise.ema_keys import interval
from emacli.recognise.explanation import SIGNATURE, STATED, Basis, Explanation
from emacli.recognise.facts import Facts, Path
from emacli.recognise.special import SPECIAL
from emacli.recognise.trainer_paths import Lookup, look_up
from emacli.tensors.records import number


@dataclass(frozen=True)
class Traits:
    trainer: str | None = None
    strength: Basis = SIGNATURE
    raw: Path | None = None
    ema: tuple[Path, ...] | None = None  # the parts of the average, whatever they are called; others are ignored
    mirrors: tuple[Path, ...] = ()  # lower-precision copies of the average, which a bundle must update too
    submodules: tuple[str, ...] = ()  # prefixes that the average's names are known to be relative to
    swapped: bool | Literal["unknown"] = False  # the raw-looking entry holds the average, and the reverse
    only_average: bool = False  # what looks like the raw weights is an average, and there is nothing else
    step: float | None = None
    global_step: float | None = None  # Lightning's, which adds up the steps of all optimizers
    epoch: float | None = None
    unit: str = "steps"
    counts_alone: bool = False  # it states the step or the epoch, so no other key is to be taken for the step
    updates: float | None = None  # of the average; 0 if it has not started
    average_step: float | None = None
    decay: float | None = None
    ramp: Ramp | None = None
    sigma_rels: tuple[float, ...] = ()
    profile: float | None = None  # which of the run's profiles this file holds
    running_mean: bool = False
    debiased: bool = False
    group_sizes: tuple[int, ...] = ()  # a nameless list follows the optimizer's parameter groups
    metrics: tuple[str, ...] = ()
    scores: dict[str, Any] = field(default_factory=dict)  # metrics that only Python can find
    history: str | None = None
    needs_bundle: bool = False
    written_last: str | None = None
    lookups: tuple[Lookup, ...] = ()  # whether each path of the user's trainer file is in this save


def identify(facts: Facts, catalogue: Catalogue, explanation: Explanation) -> Traits:
    """Trainers build on each other, so several may match. They must then agree on whatever both state."""
    found = {
        trainer: "--trainer" if catalogue.is_forced else _evidence(trainer, facts) for trainer in catalogue.trainers
    }
    matched = {trainer: evidence for trainer, evidence in found.items() if evidence}
    bases = {built_in()[trainer.extends] for trainer in matched if trainer.extends}
    leaders = [trainer for trainer in matched if trainer not in bases]
    if not leaders:
        return Traits()
    agreed: dict[str, Any] = {}
    stated_by: dict[str, Trainer] = {}
    for trainer in leaders:
        inherited = _stated(built_in()[trainer.extends], facts) if trainer.extends else {}
        for name, value in (inherited | _stated(trainer, facts)).items():
            first = stated_by.setdefault(name, trainer)
            if agreed.setdefault(name, value) != value:
                raise UndecidedError(
                    f"{facts.place}: the {name} may be {agreed[name]} (as {first.name} saves it) or {value} "
                    f"(as {trainer.name} saves it). Settle it with {option('trainer')}",
                    *(Change(f"as {rival.name} saves it", {"trainer": rival.path.stem}) for rival in (first, trainer)),
                )
    strength: Basis = STATED if catalogue.is_forced else SIGNATURE
    explanation.decided(facts.place, "trainer", leaders[0].name, strength, matched[leaders[0]], "--trainer")
    return Traits(leaders[0].name, strength, **agreed)


def _evidence(trainer: Trainer, facts: Facts) -> str | None:
    for conditions in trainer.signature:
        # Most files have nothing to do with their neighbours, unless their name or contents say so first.
        is_about_folder = conditions[0].endswith(":") and not facts.place.is_folder and not facts.save.is_standard_file
        if not is_about_folder and all(map(facts.holds, conditions)):
            return "it has " + " and ".join(c.rstrip(":") for c in conditions if not c.startswith("!"))
    return None


def _stated(trainer: Trainer, facts: Facts) -> dict[str, Any]:
    variants = (variant for variant in trainer.variants if all(map(facts.holds, variant.get("when", []))))
    fields = trainer.fields | next(variants, {})

    def paths(name: str) -> list[Path]:
        return [path for place in fields.get(name, ()) for path, value in facts.matches(place) if value is not None]

    values: dict[str, Any] = {name: fields[name] for name in (*SWITCHES, "unit") if name in fields}
    for name in ("step", "epoch", "decay", "profile", "average_step", "updates"):
        values[name] = facts.number(*fields.get(name, ()))
    values |= {name: tuple(paths(name)) for name in ("ema", "mirrors") if name in fields}
    values["raw"] = next(iter(paths("raw")), None)
    if trainer not in built_in().values():  # those describe many versions, so no save has all of their paths
        if "raw" in fields and values["raw"] is None:
            raise NoWeightsError(
                f"{facts.place}: it has no {listing(fields['raw'])}, where {trainer.name} keeps its weights"
            )
        values["lookups"] = look_up(trainer, fields, facts)
    swapped, widths = fields.get("swapped"), facts.get(*fields.get("sigma_rels", ()))
    if swapped is not None:
        values["swapped"] = (
            "unknown" if swapped == ["unknown"] else swapped is True or any(map(facts.holds, swapped or ()))
        )
    if widths is not None:
        values["sigma_rels"] = tuple(filter(None, map(number, widths if isinstance(widths, list) else [widths])))
    values |= {name: tuple(fields[name]) for name in ("submodules", "metrics") if name in fields}
    values |= {"history": next(iter(fields.get("history", ())), None), "written_last": trainer.written_last}
    values["counts_alone"] = "step" in fields or None
    if fields.keys() & {"warmup", "update_every", "fixed_decay"}:
        every = interval(facts.number(*fields.get("update_every", ())))
        values["ramp"] = Ramp(fields.get("warmup", "none"), every=every, decay=fields.get("fixed_decay"))
    if trainer.python:
        if trainer.python not in SPECIAL:
            raise UsageError(f"trainer '{trainer.name}': 'python' names a function that emacli does not have")
        values |= SPECIAL[trainer.python](facts, values)
    return {name: value for name, value in values.items() if value is not None}
