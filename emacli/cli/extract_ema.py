from typing import Any

import emacli
from emacli.cli.flags import Inputs, Json, Output, Quiet, examples, with_options
from emacli.cli.summary import show
from emacli.cli.terminal import progress_bar
from emacli.settings.options import ExtractOptions

EXAMPLES = examples(
    "emacli extract-ema last.ckpt -o ema.safetensors",
    "emacli extract-ema iter_9000.pth --module diffusion --dtype bfloat16 -o unet.pt",
    "emacli extract-ema run/epoch_*.pth -o 'ema/{}.safetensors'",
)


@with_options(ExtractOptions)
def command(inputs: Inputs, output: Output, json: Json = False, quiet: Quiet = False, **options: Any) -> None:
    """Write a checkpoint's stored EMA under the model's own names."""
    with progress_bar(quiet) as progress:
        report = emacli.extract_ema(inputs, output, progress=progress, **options)
    show(report, json, quiet)
