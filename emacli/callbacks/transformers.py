"""For the Hugging Face Trainer: `Trainer(..., callbacks=[RecorderCallback(save_every=1000)])`."""

from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, TrainerCallback

from emacli.recording.recorder import Recorder
from emacli.settings.options import PathLike


def _save_configs(model: Any, folder: Path) -> None:
    """So that `-o merged` is a model folder."""
    config = deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")


class RecorderCallback(TrainerCallback):
    """Takes `Recorder`'s options. The folder defaults to `snapshots` in the output folder."""

    def __init__(self, folder: PathLike | None = None, **options: Any) -> None:
        self.folder, self.options = folder, options

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        model = objects["model"]
        self.recorder = Recorder(model, self.folder or Path(args.output_dir, "snapshots"), **self.options)
        if isinstance(model, PreTrainedModel) and state.is_world_process_zero:
            with suppress(OSError):  # the recorder reports a full disk
                _save_configs(model, self.recorder.folder)

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.recorder.update(state.global_step)

    def on_save(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.recorder.flush()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if control.should_training_stop:  # before the best weights are loaded
            self.recorder.save()

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.recorder.close()
