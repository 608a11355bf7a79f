"""Which candidates get tried: the trainer's own weights, a grid, a search or a greedy soup."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from emacli.base.errors import EmacliError
from emacli.base.notes import Notes
from emacli.inputs.reader import Reader
from emacli.inputs.recording import Recording
from emacli.inputs.series import Series, load_series
from emacli.recognise.ema_files import SIDE_FILE
from emacli.recognise.explanation import Explanation
from emacli.recognise.members import Member
from emacli.report.schema import Candidate
from emacli.settings.method import Method, Setting, parse_method
from emacli.settings.records import Given
from emacli.settings.sweeps import Variant
from emacli.storage.places import Place
from emacli.tuning.search import Range, next_position, opening
from emacli.tuning.trials import Bench, Trial

MEAN = Method("mean", [Setting()], [])


def _plain(name: str, series: Series, members: list[Member], newest_only: bool = False) -> Trial:
    settings = replace(series.reader.settings, method=MEAN)
    return Trial(Candidate(name, None, None, None, None, None), series, members, settings, newest_only)


def newest(series: Series, member: Member) -> Trial:
    if isinstance(series, Recording) and series.manifest([member]).snapshots[-1].lacks_trained_weights:
        return _plain("newest interval's mean", series, [member], newest_only=True)
    return _plain("newest checkpoint", series, [member], newest_only=True)


def stored(series: Series, member: Member, sources: Sequence[str | Place]) -> list[Trial]:
    """The averages that the trainer kept, in the newest save or in a file beside it."""
    if isinstance(series, Recording):
        return []
    reader, trials = series.reader, []
    own = [weights.name for weights in reader.description(member).averages]
    has_side_files = any(left.reason == SIDE_FILE for left in series.explanation.left_out)
    if reader.source not in (None, "raw", *own):
        return []
    for name in own or ["ema"] * has_side_files:
        recorded = {key: value for key, value in reader.settings.recorded.items() if not key.startswith("stored")}
        reading = replace(reader.settings.reading, source=name)
        settings = replace(reader.settings, reading=reading, method=MEAN, recorded=recorded | {"source": name})
        with suppress(EmacliError):  # it has not started, or lacks the module
            if own:
                its_reader = Reader(settings, reader.purpose)
                (average,) = its_reader.read([member.found])
                its_series = Series(
                    [replace(average, step=member.step)], series.clock, its_reader, Explanation(), series.protected
                )
            else:
                its_series = load_series(sources, settings, reader.purpose, Notes())
            same = [other for other in its_series.members if other.step == member.step and not other.refusal]
            if same and name != member.terms[-1].weights.name:
                trials.append(_plain(f"stored {name}", its_series, same[-1:], newest_only=True))
    return trials


def _trials(series: Series, members: list[Member], variant: Variant, method: Method) -> list[Trial]:
    last, trials = variant.settings.selection.last, []
    for setting in method.settings:
        name = " ".join(filter(None, [method.describe(setting), variant.swept.get("coefficients")]))
        candidate = Candidate(name + (f", last {last}" if last else ""), setting.value, last, None, None, None)
        trials.append(
            Trial(candidate, series, members, replace(variant.settings, method=replace(method, settings=[setting])))
        )
    return trials


def grid(bench: Bench, series: Series, members: list[Member], variant: Variant) -> list[Trial]:
    trials = _trials(series, members, variant, variant.settings.method)
    bench.score(trials)
    return trials


def search_range(series: Series, members: list[Member], method: Method) -> Range:
    steps = sorted({(member.step or 0) + series.clock.shift - method.start_step for member in members})
    if isinstance(series, Recording):  # even one interval spans many steps
        steps.insert(0, max(0, series.saves[members[0]].record["first"] - 1 - method.start_step))
    times = range(1, len(steps) + 1) if method.per == "checkpoint" else steps
    return Range.of(method.name, list(map(float, times)), bool(method.stored) or len(members[-1].terms) > 1)


def search(
    bench: Bench, series: Series, members: list[Member], variant: Variant, given: Given, count: int
) -> list[Trial]:
    """`given` has the options, with any number in the place of `auto`."""
    span, tried = search_range(series, members, variant.settings.method), dict[float, Trial]()
    positions = list(opening(count))
    while positions:
        method = parse_method({**given, span.option: [span.value(position) for position in positions]})
        trials = _trials(series, members, variant, method)
        bench.score(trials)
        tried |= zip(positions, trials, strict=True)
        following = next_position({position: bench.loss(trial) for position, trial in tried.items()})
        is_new = span.value(following) not in map(span.value, tried)
        positions = [following] if is_new and len(tried) < count else []
    return [tried[position] for position in sorted(tried)]


def greedy(bench: Bench, series: Series, members: list[Member]) -> list[Trial]:
    """Wortsman et al.'s greedy soup: best input first, then each that improves the mean."""

    def soup(name: str, saves: list[Member]) -> Trial:
        trial = _plain(name, series, [member for member in members if member in saves])
        bench.score([trial])
        return trial

    trials = [soup(str(save), [save]) for save in members]
    best, *ranked = sorted(trials, key=bench.loss)
    for addition in (trial for trial in ranked if trial.candidate.score is not None):
        saves = best.members + addition.members
        trials.append(soup(f"soup of {len(saves)}, adding {addition.candidate.name}", saves))
        best = min(best, trials[-1], key=bench.loss)
    return trials
