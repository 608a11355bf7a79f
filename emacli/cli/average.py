import os
from typing import Any

import emacli
from emacli.cli.flags import Inputs, Json, Output, Quiet, examples, with_options
from emacli.cli.summary import show
from emacli.cli.terminal import progress_bar
from emacli.settings.options import AverageOptions

EXAMPLES = examples(
    "emacli average ckpts/*.pt --decay 0.999 -o ema.safetensors",
    "emacli average runs/my-run --last 10 -o merged",
    "emacli average run --sigma-rel 0.05:0.2:0.05 -o 'ema-{}.safetensors'",
    "emacli average run --stored-decay 0.999 --decay 0.9995 --bundle -o longer.pt",
)


@with_options(AverageOptions)
def command(inputs: Inputs, output: Output, json: Json = False, quiet: Quiet = False, **options: Any) -> None:
    """Average checkpoints: a mean, an EMA, a Karras average or a soup."""
    follower = options["distributed"] and int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0) > 0
    with progress_bar(quiet or follower) as progress:
        report = emacli.average(inputs, output, progress=progress, **options)
    if not follower:
        show(report, json, quiet)
