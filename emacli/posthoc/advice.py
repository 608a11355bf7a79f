"""Says when the EMA that a trainer kept would bring an average of its raw weights much closer."""

from emacli.base.notes import Notes
from emacli.posthoc.stored import Averages
from emacli.profiles.solve import Problem, amplified_rounding
from emacli.recognise.members import Member
from emacli.settings.method import Method

MOST_SAVES = 100  # beyond this the trial solve is slow, and the raw weights are dense anyway
WORTH_SAYING, MUCH_CLOSER = 0.05, 3  # a fit error, and a factor on it


def suggest_stored(averages: Averages, chosen: list[Member], method: Method, notes: Notes) -> None:
    steps = sorted({member.step or 0 for member in chosen})
    track = next((own for own in averages.tracks if any(own.term is term for term in chosen[-1].beside)), None)
    target = method.settings[len(method.settings) // 2].schedule
    if not track or not target or not 1 < len(steps) <= MOST_SAVES or steps[-1] <= method.start_step:
        return
    steps = [step for step in steps if step in track.times and step in track.raw]
    alone = Problem(steps, [None] * len(steps), method.start_step).solve([target])[0].error if len(steps) > 1 else 0
    profile = averages.find(track) if alone > WORTH_SAYING else None
    if profile is None or averages.contradiction(track, profile):
        return
    schedule = profile.schedule
    inputs = [own for step in steps if track.times[step] for own in ((track.times[step], schedule), (step, None))]
    inputs.sort(key=lambda own: own[0])
    (fit,) = Problem([time for time, _ in inputs], [own for _, own in inputs], method.start_step).solve([target])
    dtypes = {dtype.name for dtype in set(track.term.table.layout.dtypes)}
    if fit.error * MUCH_CLOSER < alone and not amplified_rounding(fit.coefficients, dtypes):
        notes.note(
            f"the checkpoints also hold an EMA, with {averages.describe(profile)}. Add --stored-decay auto to use it, "
            f"which would cut the fit error from {alone:.2g} to {fit.error:.2g}"
        )
