from typing import Any

import emacli
from emacli.cli.flags import INPUTS, JSON, OUTPUT_PATH, QUIET, Command, Option, flags_of
from emacli.cli.terminal import Cell, Styled, line, print_json, progress_bar, remarks, table
from emacli.report.schema import Candidate
from emacli.settings.options import TuneOptions

EXAMPLES = (
    "emacli tune run --sigma-rel auto --eval-function eval.py:loss --minimize -o best.safetensors",
    "emacli tune run --last 2,4,8 --eval 'python eval.py {}' --minimize -o best.pt --report tune.html",
    "emacli tune seeds/*.pt --greedy --eval 'python accuracy.py {}' --maximize -o soup.pt",
)
EVAL = Option("--eval", "evaluate", metavar="COMMAND", help="Run on each candidate {}; its last line gives the score.")


def tune(inputs: tuple[str, ...], output: str, evaluate: str | None, json: bool, quiet: bool, **options: Any) -> None:
    """Try several averages with your own evaluation, and keep the best."""

    def scored(candidate: Candidate) -> None:
        if candidate.error:
            line(Styled("failed ", "warning"), f"{candidate.name}: {candidate.error}", err=True)
        elif not quiet:
            origin = (
                " (kept from before)" if candidate.reused else f", from: {candidate.line}" if candidate.line else ""
            )
            line(Styled(f"scored {candidate.name}: {candidate.score:.6g}{origin}", "dim"), err=True)

    with progress_bar(quiet) as progress:
        result = emacli.tune(inputs, output, evaluate, on_score=scored, progress=progress, **options)
    if json:
        print_json(result)
    elif not quiet:
        line(Styled("Wrote ", "good"), Styled(result.report.outputs[0].path, "bold"), f": {result.best.name}")
        line()
        rows = map(_row, (result.baseline, *result.stored, *result.candidates))
        table(["candidate", ">score", ">gain", ""], list(rows), elastic=0)
    remarks(result, quiet)


def _row(candidate: Candidate) -> list[Cell]:
    score = "failed" if candidate.score is None else f"{candidate.score:.6g}"
    gain = "" if candidate.gain is None else f"{candidate.gain:+.4g}"
    return [
        Styled(text, "good" if candidate.kept else "")
        for text in (candidate.name, score, gain, "kept" * candidate.kept)
    ]


command = Command(tune, INPUTS, [OUTPUT_PATH, EVAL, *flags_of(TuneOptions), JSON, QUIET], EXAMPLES)
