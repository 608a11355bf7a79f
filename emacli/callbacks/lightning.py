"""For Lightning: `Trainer(callbacks=[RecorderCallback(save_every=1000)])`."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from emacli.recording.recorder import Recorder
from emacli.settings.options import PathLike

# The library comes under two names, and each trainer checks for its own base class.
_BASES = [import_module(name).Callback for name in ("lightning", "pytorch_lightning") if find_spec(name)]
if not _BASES:
    raise ModuleNotFoundError("No module named 'lightning'", name="lightning")


class RecorderCallback(*_BASES):  # type: ignore[misc]
    """Takes `Recorder`'s options. The folder defaults to `snapshots` in the log folder of the run's first attempt."""

    def __init__(self, folder: PathLike | None = None, **options: Any) -> None:
        self.folder, self.options = folder, options
        self.recorder: Recorder | None = None

    def state_dict(self) -> dict[str, str]:
        return {"folder": str(self.recorder.folder)} if self.recorder else {}

    def load_state_dict(self, state: dict[str, str]) -> None:
        if not self.folder and Path(state["folder"]).is_dir():  # a resumed run logs to a new `version_N`
            self.folder = state["folder"]

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if not trainer.fast_dev_run:
            self.recorder = Recorder(module, self.folder or Path(trainer.log_dir, "snapshots"), **self.options)
        self._resumed_at = trainer.global_step

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self.recorder and trainer.global_step > self._resumed_at:  # gradients may accumulate over the first batches
            self.recorder.update(trainer.global_step)

    def on_train_end(self, *_: Any) -> None:
        if self.recorder:
            self.recorder.close()

    on_exception = on_train_end
