from typing import Any

import emacli
from emacli.cli.flags import INPUTS, JSON, OUTPUT_PATH, QUIET, Command, flags_of
from emacli.cli.summary import show
from emacli.cli.terminal import progress_bar
from emacli.settings.options import ExtractOptions

EXAMPLES = (
    "emacli extract-ema last.ckpt -o ema.safetensors",
    "emacli extract-ema iter_9000.pth --module diffusion --dtype bfloat16 -o unet.pt",
    "emacli extract-ema run/epoch_*.pth -o 'ema/{}.safetensors'",
)


def extract_ema(inputs: tuple[str, ...], output: str, json: bool, quiet: bool, **options: Any) -> None:
    """Write a checkpoint's stored EMA under the model's own names."""
    with progress_bar(quiet) as progress:
        report = emacli.extract_ema(inputs, output, progress=progress, **options)
    show(report, json, quiet)


command = Command(extract_ema, INPUTS, [OUTPUT_PATH, *flags_of(ExtractOptions), JSON, QUIET], EXAMPLES)
