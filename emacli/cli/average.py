import os
from typing import Any

import emacli
from emacli.cli.flags import INPUTS, JSON, OUTPUT_PATH, QUIET, Command, flags_of
from emacli.cli.summary import show
from emacli.cli.terminal import progress_bar
from emacli.settings.options import AverageOptions

EXAMPLES = (
    "emacli average ckpts/*.pt --decay 0.999 -o ema.safetensors",
    "emacli average runs/my-run --last 10 -o merged",
    "emacli average run --sigma-rel 0.05:0.2:0.05 -o 'ema-{}.safetensors'",
    "emacli average run --stored-decay 0.999 --decay 0.9995 --bundle -o longer.pt",
)


def average(inputs: tuple[str, ...], output: str, json: bool, quiet: bool, **options: Any) -> None:
    """Average checkpoints: a mean, an EMA, a Karras average or a soup."""
    follower = options["distributed"] and int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0) > 0
    with progress_bar(quiet or follower) as progress:
        report = emacli.average(inputs, output, progress=progress, **options)
    if not follower:
        show(report, json, quiet)


command = Command(average, INPUTS, [OUTPUT_PATH, *flags_of(AverageOptions), JSON, QUIET], EXAMPLES)
