import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Unpack

from emacli.base.errors import ChangedError, DamagedError, RequestError, UsageError, WritingError
from emacli.base.notes import Notes
from emacli.base.spelling import option
from emacli.pipeline.calls import call, path_text
from emacli.pipeline.run import Run
from emacli.plan.destinations import Destination, expand
from emacli.recognise.folders import DEPTH
from emacli.recognise.members import Member
from emacli.recognise.repeats import digest
from emacli.report.schema import Report
from emacli.report.sets import command_line
from emacli.settings.options import PathLike, Progress, WatchOptions, checked
from emacli.settings.parse import parse_settings
from emacli.settings.sweeps import Variant
from emacli.storage.locate import locate, one_look
from emacli.storage.places import Place
from emacli.storage.sources import reading, version
from emacli.storage.staging import MARK, Stage
from emacli.watching.output import Output
from emacli.watching.present import present

INTERVAL = 2.0


def watch(
    run: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    once: bool = False,
    interval: float = INTERVAL,
    on_update: Callable[[Report], None] | None = None,
    on_problem: Callable[[str], None] | None = None,
    stop: threading.Event | None = None,
    progress: Progress | None = None,
    **options: Unpack[WatchOptions],
) -> Report | None:
    """Follow a run folder, and keep `output` equal to the average of every checkpoint that it has held.

    Looks every `interval` seconds until `stop` is set, or only `once`. A save that cannot be folded goes to
    `on_problem`, and the watch carries on. With several values for the method, `{}` in `output` stands for each, and
    each gets its own updates. Returns the last update, or None if there was none.
    """
    with call() as current, ExitStack() as locks:
        only = run[0] if isinstance(run, list | tuple) and len(run) == 1 else run  # an answer's inputs are a list
        given, folder, target = checked(options, WatchOptions), os.path.expanduser(path_text(only)), path_text(output)
        pace = {"once": bool(once), "interval": None if interval == INTERVAL else interval}
        callbacks = {"on_update": on_update, "on_problem": on_problem, "stop": stop, "progress": progress}
        current.remember("watch", [folder], output, given, **pace, **callbacks)
        if not 0 < interval < 1e6:
            raise UsageError(f"{option('interval', interval)}: expected a positive number of seconds")
        template = Run("watch", command_line("watch", [folder], given, target), parse_settings(given), progress)
        watcher, stop = _Watcher(folder, target, template, on_update, on_problem), stop or threading.Event()
        for own in watcher.outputs:
            locks.enter_context(_lock(own.destination))
            own.destination.try_writing()
        seen = None
        while True:
            try:
                with reading(), one_look():
                    place = locate(folder)
                    if (listing := _listing(place)) != seen:
                        seen = listing
                        watcher.look(place)
            except (ChangedError, DamagedError, WritingError, RequestError, OSError) as problem:
                if once:
                    raise
                seen = seen if isinstance(problem, DamagedError) else None
                watcher.tell(f"{problem}. Watching goes on")
            if once or stop.wait(interval):
                return watcher.latest


def _lock(destination: Destination) -> Stage:
    """A bucket has no locks, so only this machine's other watchers are kept from an output in one."""
    if not destination.bucket:
        return Stage(destination.path, "watch")
    name = hashlib.sha256(os.fsencode(destination.bucket.address)).hexdigest()
    stage = Stage(Path(tempfile.gettempdir(), name), "watch")
    stage.shown = destination
    return stage


def _listing(run: Place) -> list[Any]:
    """Changes whenever a file of the run does."""
    if run.remote:
        from emacli.storage.remote import RemotePlace

        assert isinstance(run, RemotePlace)
        return [(name, file.version) for name, file in run.files().items() if MARK not in name]
    return _local_listing(run.path, DEPTH + 2)


def _local_listing(folder: str, depth: int) -> list[Any]:
    def state(entry: os.DirEntry[str]) -> object:
        try:
            return _local_listing(entry.path, depth - 1) if entry.is_dir() else version(entry.stat())
        except OSError:  # a dead link, or something that vanished just now
            return None

    try:
        with os.scandir(folder) as entries:
            return sorted((entry.name, state(entry)) for entry in entries if depth and MARK not in entry.name)
    except OSError:
        return []


class _Watcher:
    def __init__(
        self,
        folder: str,
        target: str,
        template: Run,
        on_update: Callable[[Report], None] | None,
        on_problem: Callable[[str], None] | None,
    ) -> None:
        self._template, self._on_update, self._on_problem = template, on_update, on_problem
        settings, method = template.settings, template.settings.method
        if method.name.startswith("wsm"):
            raise UsageError("watch cannot keep a WSM profile, which depends on the run's final length")
        run = locate(folder)  # wrong credentials show now, and are not waited out
        if run.path.startswith(("http://", "https://")) or (run.exists() and not run.is_folder):
            raise UsageError(f"{run}: watch follows a run folder, on a disk or in a bucket")
        self._purpose = template.purpose(target)
        labels = Variant(settings, {}).labels()
        self.outputs = [
            Output(run.path, destination, replace(settings, method=replace(method, settings=[setting])))
            for destination, setting in zip(expand(target, labels, "the sweep"), method.settings, strict=True)
        ]
        self.latest: Report | None = None
        self._told: set[str] = set()

    def tell(self, problem: str) -> None:
        if problem not in self._told and self._on_problem:
            self._on_problem(problem)
        self._told.add(problem)

    def look(self, folder: Place) -> None:
        if not folder.exists():
            self.tell(f"{folder} does not exist yet")
            return
        notes = Notes()
        series = present(folder, self._template.settings, self._purpose, notes)
        digests = cache(digest)

        def digest_of(member: Member) -> int:
            return digests(member.terms[-1].table)

        for output in self.outputs:
            run = Run("watch", self._template.command_line, output.settings, self._template.progress, notes=notes)
            if report := output.catch_up(run, series, digest_of):
                self.latest = report
                if self._on_update:
                    self._on_update(report)
        for warning in notes.warnings:
            self.tell(warning)
