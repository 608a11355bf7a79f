import errno
import logging
import operator
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, Unpack

import torch

from emacli.averaging import average
from emacli.base.errors import BadValuesError, EmacliError, UsageError
from emacli.base.text import counted, listing, printable
from emacli.engine.ranks import Ranks, Team
from emacli.formats.recording import snapshot_files
from emacli.loading import LoadedRun, load_description
from emacli.recording.moments import FOLDS, Interval
from emacli.recording.resuming import find_base, new_run, set_aside
from emacli.recording.sampler import Sampler, host_copies
from emacli.recording.share import ReshapedError, Share, local_part
from emacli.recording.writing import Writer
from emacli.report.schema import Report
from emacli.settings.options import AverageOptions, PathLike
from emacli.storage.places import Place
from emacli.storage.urls import is_url

SAMPLES = 50  # in an interval, by default
_log = logging.getLogger("emacli")


class Recorder:
    """Saves snapshots during training, from which `average` can make any EMA afterwards.

    It samples the weights once in `every` steps, and writes once in `save_every`. The sums lie beside the weights, or
    on `device`. With several ranks the first writes, or each its shards; `writer` says so outright.

        with emacli.Recorder(model, "run/snapshots", save_every=1000) as recorder:
            for step, batch in enumerate(batches, 1):
                train(model, batch)
                recorder.update(step)
    """

    def __init__(
        self,
        model: torch.nn.Module,
        folder: PathLike,
        save_every: int = 1000,
        *,
        every: int | None = None,
        device: str | torch.device | None = None,
        writer: bool | None = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise UsageError(f"Recorder takes a torch module, not a {type(model).__name__}")
        if is_url(os.fspath(folder)):
            raise UsageError("Recorder writes to a disk. Record there, and copy the folder to the bucket")
        self.save_every = _whole("save_every", save_every, 1)
        self.every = max(1, round(save_every / SAMPLES)) if every is None else _whole("every", every, 1)
        if self.every > self.save_every:
            raise UsageError(f"every={every} is more than save_every={save_every}")
        self.folder = Path(folder).expanduser().absolute()
        self.problems: list[str] = []  # all that was logged as a warning
        self._model, self._writes = model, writer
        self._device = None if device is None else torch.device(device)
        self._step: int | None = None  # of the last update
        self._resumed: int | None = None  # the first step of a stretch that has yet to begin
        self._active: tuple[Sampler, Writer] | None = None
        self._is_failing = self._is_closed = False
        self._thread = ThreadPoolExecutor(1, "emacli-recorder")
        self._pending: Future[None] | None = None
        self._described: LoadedRun | None = None  # the folder at this step, so that further previews are prepared
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise EmacliError(f"{folder}: cannot record there: {error.strerror}") from None

    def update(self, step: int) -> None:
        """Call it after each optimizer step. A step below the last one means that the training went back."""
        step, last = _whole("step", step, 0), self._step
        if step == last:
            return
        self._step, self._described = step, None
        if last is None or step < last or self._is_closed:
            self._resumed, self._active, self._is_closed = step, None, False
            self._begin(step)
        elif self._resumed is not None:
            if step // self.every > last // self.every:
                self._begin_again(step)
        elif self._active:
            # Samples lie in the middle of the steps that they stand for.
            is_sampled = (step + self.every // 2) // self.every > (last + self.every // 2) // self.every
            with self._going_on(self._active[0], step) as sampler:
                if is_sampled:
                    with _detached():
                        sampler.sample(step)
                if sampler.check(wait=False):
                    self._is_failing = False
        if self._active:
            self._active[0].mark()
            if last is not None and step // self.save_every > last // self.save_every:
                self.save()

    def save(self) -> None:
        """End the interval now, so that the folder reaches to the last update. It is written in the background."""
        if not self._active or self._step is None or self._step < self._active[0].interval.first:
            return
        (sampler, writer), step = self._active, self._step
        self.flush()  # so that one interval at most waits in memory
        with self._going_on(sampler, step), _detached():
            is_current = sampler.is_as_marked
            if not sampler.interval.steps and is_current:
                sampler.sample(step)
            if sampler.interval.steps:
                ended = sampler.end(step if is_current else sampler.interval.steps[-1], is_current)
                self._is_failing = False
                what = f"steps {ended.interval.first:,} to {ended.step:,} were not saved"
                self._in_background(what, lambda: writer.write_interval(ended, self._report))

    def flush(self) -> None:
        """Wait for the writes that are under way."""
        if self._pending:
            self._pending.result()

    def close(self) -> None:
        """Save what there is of the last interval, and free the sums."""
        self.save()
        if self._active:
            self.flush()
            self._in_background("the first weights were not saved", self._active[1].write_base)
        self.flush()
        if self._is_failing:
            _log.warning(printable(f"emacli: {self.folder} does not reach to the last step: {self.problems[-1]}"))
        self._active, self._is_closed, self._is_failing = None, True, False
        self._described = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @contextmanager
    def averaged(self, **options: Unpack[AverageOptions]) -> Iterator[Report | None]:
        """Within the block, the model holds the average up to the last update. Every rank must call it.

        If no saved interval ends there, the model keeps its own weights, and the block gets None for a report.
        """
        self.save()
        self.flush()
        if not all(self._team(self._writes is None).exchange(self._resumed is None)) or not self._reaches_the_step():
            _log.warning(
                printable(f"emacli: {self.folder} has no average of this step, so the model keeps its weights")
            )
            yield None
            return
        state = self._model.state_dict()
        tensors = {key: local_part(value) for key, value in state.items() if isinstance(value, torch.Tensor)}
        trained = host_copies(tensors)
        try:
            self._described = self._described or load_description(self.folder)
            yield average(self._described, self._model, **options)
        finally:
            state = self._model.state_dict()  # FSDP2 drops the weights that it gathered from the average
            with torch.no_grad():
                for key, tensor in trained.items():
                    local_part(state[key]).copy_(tensor)

    def _reaches_the_step(self) -> bool:
        files = snapshot_files(Place(str(self.folder)))
        return any(own[:2] == (self._step, "interval") and len(files[own]) == own.ranks for own in files)

    def _team(self, is_shared: bool) -> Team:
        has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        return Ranks.of_group(None) if is_shared and has_ranks else Team()

    def _begin_again(self, step: int) -> None:
        """In the middle of a training, a refusal ends only the recording."""
        try:
            self._begin(step)
        except EmacliError as refusal:
            self._report("the recording has stopped", refusal)
            self._resumed, self._is_failing = None, True

    def _begin(self, step: int) -> None:
        """If the folder cannot be made ready, this is tried again a few steps later."""
        self.flush()
        share = Share.of(self._model)
        team = self._team(share.is_sharded)
        if not share.is_sharded and not (self._team(True).rank == 0 if self._writes is None else self._writes):
            self._resumed = None
            return
        # By this exchange, every rank has also finished its writes.
        if spoilt := [name for own in team.exchange(share.with_nan()) for name in own]:
            self._report_once("nothing is being recorded", BadValuesError(f"NaN in {listing(spoilt, 3)}"))
            return
        resumed = self._resumed or 0
        outcomes = team.exchange(self._prepared(resumed, share) if team.rank == 0 else None)
        if isinstance(outcomes[0], EmacliError):
            raise outcomes[0]
        if outcomes[0] is None:
            return
        found = find_base(self.folder, resumed, share)
        team.exchange(None)  # before any rank writes a new base
        writer = Writer(self.folder, outcomes[0], share, team.rank, team.size)
        with _detached():
            if found:
                writer.adopt_base(found[1])
            else:
                writer.hold_base(step, host_copies(share.now()[0]))
            stride = max(1, self.save_every // self.every // FOLDS)
            sampler = Sampler(share, writer, self._device, Interval(step if found else step + 1, stride))
        self._active, self._resumed, self._is_failing = (sampler, writer), None, False
        self._in_background("the first weights were not saved yet", writer.write_base)

    def _prepared(self, step: int, share: Share) -> str | EmacliError | None:
        """The run's name, once the folder holds nothing that the new steps would contradict."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            found = find_base(self.folder, step, share)
            moved = set_aside(self.folder, step if found else 0)
        except EmacliError as refusal:
            return refusal
        except OSError as error:
            self._report_once("nothing is being recorded", error)
            return None
        if moved:
            what = f"the training goes on from step {step - 1:,}" if found else "a new run begins"
            _log.warning(printable(f"emacli: {what}, so {counted(moved[0], 'snapshot file')} went to {moved[1]}"))
        return found[0] if found else new_run()

    @contextmanager
    def _going_on(self, sampler: Sampler, step: int) -> Iterator[Sampler]:
        """What spoils an interval costs that interval, and never the training."""
        try:
            yield sampler
        except (EmacliError, OSError, MemoryError, torch.cuda.OutOfMemoryError) as error:
            self._report_once(
                f"nothing is recorded from step {sampler.interval.first:,}, for as long as this lasts", error
            )
            sampler.start_again(step + 1)
            if isinstance(error, ReshapedError):
                self._resumed, self._active = step + 1, None

    def _in_background(self, failure: str, write: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                with _detached():
                    write()
            except Exception as error:
                self._report(failure, error)

        try:
            self._pending = self._thread.submit(attempt)
        except RuntimeError:  # Python is exiting, and starts no thread
            attempt()

    def _report_once(self, what: str, error: BaseException) -> None:
        """Until the recording has worked again."""
        if not self._is_failing:
            self._report(what, error)
        self._is_failing = True

    def _report(self, what: str, error: BaseException) -> None:
        self.problems.append(printable(f"{self.folder}: {what}: {getattr(error, 'strerror', None) or error}"))
        _log.warning("emacli: %s. The training goes on", self.problems[-1])


@contextmanager
def _detached() -> Iterator[None]:
    """Sums that were made in inference mode could not be updated outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _whole(name: str, value: Any, least: int) -> int:
    try:
        if (number := operator.index(value)) >= least:
            return number
    except TypeError:
        pass
    raise UsageError(f"{name}={value!r}: expected a whole number, {least} or more")
