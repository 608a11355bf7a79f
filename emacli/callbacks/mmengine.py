"""For mmengine: `custom_hooks = [dict(type="RecorderHook", save_every=1000)]`, with this in `custom_imports`."""

from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from emacli.recording.recorder import Recorder
from emacli.settings.options import PathLike


class RecorderHook(Hook):
    """Takes `Recorder`'s options. The folder defaults to `snapshots` in the work folder. Steps are iterations."""

    def __init__(self, folder: PathLike | None = None, **options: Any) -> None:
        self.folder, self.options = folder, options

    def before_train(self, runner: Any) -> None:
        self.recorder = Recorder(runner.model, self.folder or Path(runner.work_dir, "snapshots"), **self.options)

    def after_train_iter(self, runner: Any, *_: Any, **__: Any) -> None:
        self.recorder.update(runner.iter + 1)

    def after_train(self, runner: Any) -> None:
        self.recorder.close()


HOOKS.register_module(module=RecorderHook)
