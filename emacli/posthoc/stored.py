"""Decides the profile of each stored average: as stated, as recorded or as measured, and checked against the values."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from emacli.base.answers import Change
from emacli.base.errors import EmacliError, UsageError
from emacli.base.spelling import option
from emacli.manifest import Clock, Ramp
from emacli.posthoc.tracks import Track
from emacli.profiles import families
from emacli.profiles.measure import Evidence
from emacli.profiles.schedules import Schedule, gamma_for, stored_schedule
from emacli.recognise.explanation import SIGNATURE, STATED, STRUCTURE, Explanation
from emacli.recognise.filenames import decimals
from emacli.recognise.members import Member, Term
from emacli.settings.method import Setting, parse_warmup
from emacli.settings.options import STORED_OPTIONS
from emacli.settings.parse import Settings

FEWEST_STEPS = 9  # a shorter selection is judged with the saves before it
POST_HOC_EVERY = 100  # the default of ema-pytorch's PostHocEMA, which its files do not record
Origin = Literal["stated", "recorded", "measured"]


@dataclass(frozen=True)
class Profile:
    schedule: Schedule
    origin: Origin
    noise: float = 0  # as in a snapshot


class Averages:
    """The stored averages of the saves that go in."""

    def __init__(self, series: list[Member], chosen: list[Member], clock: Clock, settings: Settings) -> None:
        self._clock, self._method, self._reading = clock, settings.method, settings.reading
        self._profiles: dict[Track, Profile | None] = {}
        self._track_of: dict[int, Track] = {}
        self.is_checked = settings.reading.check and not settings.method.paper
        self.are_unmarked = bool(self._method.stored) and not any(
            term.weights.is_average or member.is_side_file for member in chosen for term in member.terms
        )
        earlier = [member for member in series if (member.step or 0) <= (chosen[-1].step or 0)]
        first = min([*sorted({member.step or 0 for member in earlier})[-FEWEST_STEPS:], chosen[0].step or 0])
        near = [member for member in earlier if (member.step or 0) >= first and not member.refusal]
        self.tracks = self._follow(sorted(dict.fromkeys([*near, *chosen]), key=lambda member: member.step or 0))

    def track(self, term: Term) -> Track | None:
        return self._track_of.get(id(term))

    def _follow(self, members: list[Member]) -> list[Track]:
        tracks: dict[object, Track] = {}
        raw = {}
        shift = self._clock.shift if self._clock.unit == "epochs" else 0
        for member in members:
            step = member.step or 0
            for term in [*member.beside, *member.terms]:
                if not (term.weights.is_average or member.is_side_file or self.are_unmarked):
                    raw[step] = term.table
                    continue
                # Files of one average each may tell theirs apart only by a decay.
                decay = term.weights.decay if len(member.terms) == 1 and not member.beside else None
                key = (_index(member, term), term.weights.sigma_rel, decay, self._by_value(member, term))
                track = self._track_of[id(term)] = tracks.setdefault(key, Track(member, term))
                track.member, track.term = member, term
                track.tables[step], track.times[step] = term.table, (member.step_of(term, self._clock) or 0) + shift
        for track in tracks.values():
            track.raw, track.sibling = raw, next((other for other in tracks.values() if other is not track), None)
        return list(tracks.values())

    def profile(self, track: Track, explanation: Explanation) -> Profile | None:
        """What the job takes it for. None if nothing says, or if it is to be weighed as plain weights."""
        if track not in self._profiles:
            self._profiles[track] = self._decide(track, explanation)
        return self._profiles[track]

    def _decide(self, track: Track, explanation: Explanation) -> Profile | None:
        method, has_source = self._method, self._reading.source is not None
        is_known = track.term.weights.sigma_rel or (track.member.traits.running_mean and has_source)
        if method.per == "checkpoint" or not (method.stored or is_known):
            return None
        if self._clock.origin == "position":
            raise EmacliError(f"stored averages need the step of each checkpoint. Give them with {option('steps')}")
        setting = self._setting(track) if method.stored else Setting()
        profile = self._stated(track, setting, explanation) if setting.schedule else self.find(track)
        if profile is None:
            raise EmacliError(
                f"{track}: its decay is not recorded, and cannot be measured. That takes two or more saves whose "
                f"values move, with raw weights or a second, short average. State it with {option('stored_decay')}, "
                f"{option('stored_sigma_rel')} or {option('stored_gamma')}"
            )
        if self.is_checked and (refusal := self.contradiction(track, profile)):
            raise refusal
        if profile.origin == "measured":
            _check_measurement(track, profile.schedule, explanation)
        if method.stored and str(profile.schedule) != str(setting.schedule):
            explanation.notes.note(f"the stored {name_of(track)} has {self.describe(profile)}")
        self.record(track, profile, explanation)
        return replace(profile, noise=track.rounding(profile.schedule))

    def find(self, track: Track) -> Profile | None:
        """With no decay from the user: as recorded, or else as measured."""
        weights, traits, ramp = track.term.weights, track.member.traits, self._ramp(track)
        if weights.sigma_rel or traits.running_mean:
            gamma = gamma_for(weights.sigma_rel) if weights.sigma_rel else 0
            return Profile(Schedule(gamma=gamma, debiased=False), "recorded")
        decay = weights.decay or ramp.decay
        known = []
        if decay and 0 < decay < 1 and self._clock.unit == "steps":
            known = self._readings(track, Schedule(rate=-math.log(decay), debiased=False))
        if known and ramp.is_recorded:
            return Profile(known[0], "recorded")
        if track.evidence is None or not (track.has_raw or any(own.forgets for own in self.tracks)):
            return Profile(known[0], "recorded") if known else None
        is_shaped = self._method.has_stored_warmup or self._method.stored_every
        shapes = self._readings(track, families.CONSTANT) if is_shaped else []
        schedule = families.measured(track.evidence, known, shapes)
        return Profile(schedule, "recorded" if schedule in known else "measured")

    def _stated(self, track: Track, setting: Setting, explanation: Explanation) -> Profile:
        assert setting.schedule
        recorded, readings = track.term.weights.decay, self._readings(track, setting.schedule)
        if setting.schedule.rate and recorded and abs(recorded - (setting.value or 0)) > 1e-7:
            explanation.notes.warn(f"the files record a decay of {recorded:g}, but --stored-decay says {setting.label}")
        if hint := setting.momentum_hint("stored_decay") if setting.schedule.rate else "":
            explanation.notes.warn(hint)
        if setting.schedule.gamma is not None and track.member.traits.profile is not None and not self._method.paper:
            readings = [replace(readings[0], every=self._method.stored_every or self._post_hoc_interval(explanation))]
        return Profile(families.likeliest(track.evidence if self.is_checked else None, readings), "stated")

    def _post_hoc_interval(self, explanation: Explanation) -> int:
        """1 or the default. All the averages share it, and the longest shows it best."""
        powers = [(own, track) for track in self.tracks if (own := self._setting(track).schedule)]
        for schedule, track in sorted(powers, key=lambda pair: pair[0].gamma or 0) if self.is_checked else ():
            if track.evidence:
                readings = [replace(schedule, every=every, phase=1) for every in (1, POST_HOC_EVERY)]
                return families.likeliest(track.evidence, readings).every
        explanation.notes.warn(
            "the averages are taken as updated at every step, which was not checked. Give PostHocEMA's "
            f"update_every (by default {POST_HOC_EVERY}) with --stored-every"
        )
        return 1

    def _readings(self, track: Track, typed: Schedule) -> list[Schedule]:
        """What a decay or a width may mean for this trainer, the likeliest first. Flags outrank what the files say."""
        method, ramp = self._method, self._ramp(track)
        own = parse_warmup(ramp.warmup, f"{track.member}: its warm-up")
        every = method.stored_every or ramp.every
        typed = replace(typed, debiased=track.member.traits.debiased, phase=int(ramp.warmup == "ema-pytorch"))
        if typed.gamma is not None:
            return [stored_schedule(replace(typed, lead=int(ramp.warmup == "ema-pytorch")), None, every)]
        if method.has_stored_warmup:
            warmups = [method.stored_warmup]
        elif ramp.is_recorded:
            warmups, typed = [own], replace(typed, min_decay=ramp.min_decay)
        else:
            warmups = [*filter(None, [method.stored_warmup, own]), None]
        return list(dict.fromkeys(stored_schedule(typed, warmup, every) for warmup in warmups))

    def _ramp(self, track: Track) -> Ramp:
        """Ramps count steps, so they mean nothing on another clock."""
        is_used = self._clock.unit == "steps" and self._reading.trainer != "none"
        return track.term.weights.ramp if is_used else Ramp()

    def _by_value(self, member: Member, term: Term) -> Setting | None:
        """The stated profile whose value a file of one average records, or has in its name."""
        decays = (term.weights.decay,) if term.weights.decay else decimals(member.place.name)
        stated = self._method.stored if _is_unnumbered(member) else []
        return next((setting for decay in decays for setting in stated if setting.value == decay), None)

    def _setting(self, track: Track) -> Setting:
        """By value, else in the order ema, ema2, ..."""
        stated, index = self._method.stored, _index(track.member, track.term)
        if setting := self._by_value(track.member, track.term):
            return setting
        if index < len(stated):
            return stated[index]
        if stated[0].schedule and (len(stated) > 1 or not _is_unnumbered(track.member)):
            raise UsageError(f"{track}: this is stored average {index + 1}, but only {len(stated)} are described")
        return stated[0]  # auto, or the one set that --source picked

    def contradiction(self, track: Track, profile: Profile) -> EmacliError | None:
        evidence, schedule = track.evidence, profile.schedule
        if evidence is None or profile.origin == "measured" or not evidence.contradicts(schedule):
            return None
        expected, seen = 1 - evidence.expected(schedule)[0][-1], 1 - evidence.estimate[-1]
        remedy, changes = self._remedy(evidence, profile)
        return EmacliError(
            f"{track}: its values contradict {self.describe(profile)}. Of the average at {evidence.begins[-1]:,.0f}, "
            f"{seen:.1%} is left at {evidence.ends[-1]:,.0f}, and that profile would leave {expected:.1%}. {remedy}. "
            f"If that is intended, add {option('no_check', True)}",
            # A profile in the options would be taken for that of the other averages too.
            *(change for change in changes if len(self.tracks) == 1 or change.options.keys() == {"stored_every"}),
            Change("the profile is right, whatever the values say", {"no_check": True}),
        )

    def _remedy(self, evidence: Evidence, profile: Profile) -> tuple[str, list[Change]]:
        fitting, spaced = families.measured(evidence), families.with_best_interval(evidence, profile.schedule)
        if not self._clock.counts_steps:
            steps = f"{option('steps')} or {option('steps_per_epoch')}"
            return f"The clock counts {self._clock.unit}, not steps: give {steps}", []
        fits: dict[str, dict[str, object]] = {}
        if evidence.loss(spaced) < evidence.loss(fitting) + 4 * len(evidence.ends) and not evidence.contradicts(spaced):
            fits[f"that profile with an update_every of {spaced.every}"] = {"stored_every": spaced.every}
        if not fits or not (profile.schedule.warmup or profile.schedule.gamma is not None):
            fits = {str(fitting): _options_for(fitting, profile)} | fits
        remedies = [
            f"{meaning} ({' '.join(option(name, value) for name, value in options.items() if value is not None)})"
            for meaning, options in fits.items()
        ]
        return f"They fit {', or '.join(remedies)}", [Change(meaning, options) for meaning, options in fits.items()]

    def describe(self, profile: Profile) -> str:
        unit = "" if self._clock.unit == "steps" else f", counted in {self._clock.unit}"
        return f"{profile.schedule}{unit} ({profile.origin})"

    def record(self, track: Track, profile: Profile, explanation: Explanation) -> None:
        strength, evidence = {
            "stated": (STATED, "the options, and what the trainer adds to them"),
            "recorded": (SIGNATURE, "the checkpoints or their trainer give it"),
            "measured": (STRUCTURE, "it fits the values best"),
        }[profile.origin]
        if self.is_checked and track.evidence:
            verdict = "contradict" if track.evidence.contradicts(profile.schedule) else "agree with"
            evidence += f"; samples over {len(track.evidence.ends)} gaps {verdict} it"
        explanation.decided(
            "the series", f"profile of {name_of(track)}", profile.schedule, strength, evidence, "--stored-decay"
        )


def _check_measurement(track: Track, schedule: Schedule, explanation: Explanation) -> None:
    assert track.evidence
    if track.evidence.renewed.max() < 1e-9:
        raise EmacliError(
            f"{track}: it does not follow the weights, so it is no EMA of them. Drop {option('stored_decay')}"
        )
    if not track.has_raw or families.is_rough(track.evidence, schedule):
        cause = "is much shorter than the gaps between saves" if track.has_raw else "has no raw weights beside it"
        explanation.notes.warn(
            f"the stored {name_of(track)} {cause}, so its decay was measured only roughly. State it if you know it"
        )


def name_of(track: Track) -> str:
    index = track.member.traits.profile
    return track.term.weights.name + ("" if index is None else f" {index:g}")


def _index(member: Member, term: Term) -> int:
    return int(member.traits.profile or term.weights.index)


def _is_unnumbered(member: Member) -> bool:
    return len(member.terms) == 1 and member.traits.profile is None


def _options_for(fitting: Schedule, refused: Profile) -> dict[str, object]:
    """The options that ask for a schedule. Measuring again does not help where the record would win."""
    options: dict[str, object] = dict.fromkeys((*STORED_OPTIONS, "stored_warmup", "stored_every"))
    if fitting.rate is None or fitting.debiased:
        if fitting.gamma is not None and fitting.gamma >= 0:
            return options | {"stored_gamma": float(f"{fitting.gamma:.3g}")}
        return options | {"stored_decay": "auto"} | ({"trainer": "none"} if refused.origin == "recorded" else {})
    options["stored_decay"] = float(f"{math.exp(-fitting.rate):.10g}")
    if fitting.warmup or refused.schedule.warmup:
        options["stored_warmup"] = fitting.warmup_text
    if max(fitting.every, refused.schedule.every) > 1:
        options["stored_every"] = fitting.every
    return options
