"""What is special to each trainer. A rule returns `Hints` for a checkpoint that it recognises, else None."""

from collections.abc import Callable

from emacli.conventions.hints import Hints
from emacli.conventions.trainers import diffusion, lightning, openmmlab, speech, supervised
from emacli.records import Checkpoint

RULES: tuple[Callable[[Checkpoint], Hints | None], ...] = (
    openmmlab.mmengine,
    openmmlab.mmcv,
    lightning.nemo,
    lightning.lightning,
    speech.fairseq,
    speech.audiocraft,
    speech.icefall,
    supervised.composer,
    supervised.ultralytics,
    supervised.timm,
    supervised.transformers,
    diffusion.nvlabs,
    diffusion.post_hoc_ema,
    diffusion.guided_diffusion,
    diffusion.diffusers,
    diffusion.kohya,
    supervised.side_file,
)


def recognise(checkpoint: Checkpoint) -> Hints:
    return next((hints for rule in RULES if (hints := rule(checkpoint))), Hints())
