"""Writes one rank's snapshots, and reads back the base that they are differences from."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from emacli.base import limits
from emacli.base.errors import BadValuesError, ChangedError, EmacliError
from emacli.formats.layout import Slot
from emacli.formats.live import DTYPES
from emacli.formats.recording import WEIGHTS, Kind, Label, metadata_of, read_part, snapshot_files
from emacli.formats.safetensors import header_of
from emacli.recording.moments import Interval, Moments
from emacli.recording.resuming import find_base
from emacli.recording.share import Share, Tensors
from emacli.recording.sums import SCALE, host_tensor, stored_type, to_host
from emacli.storage.places import Place
from emacli.storage.sources import reading
from emacli.storage.staging import Stage
from emacli.tensors.gather import Gatherer
from emacli.tensors.records import Weight

IN_TAIL = ("curvature", "remainder")  # short averages need these, but only of the newest two intervals
PEEK = 256  # a tensor that has moved nearly always shows it this early
SYNCED_BYTES = 128 << 20
Curves = dict[str, dict[str, Any]]


@dataclass
class Ended:
    """An interval, with its tensors in the host's memory."""

    step: int
    interval: Interval
    moments: Moments
    terms: dict[str, Tensors]
    weights: Tensors  # all that have moved, as they are now
    has_tail: bool  # the weights are those of `step`


class Writer:
    def __init__(self, folder: Path, run: str, share: Share, rank: int, ranks: int) -> None:
        self._folder, self._run, self._share, self._rank, self._ranks = folder, run, share, rank, ranks
        self._base: dict[str, Weight] = {}
        self._unwritten: tuple[int, Tensors] | None = None  # the base, until it is on disk
        self._details: dict[str, tuple[dict[str, Any], Tensors]] = {}  # of the last interval, for the next tail

    def adopt_base(self, tensors: dict[str, Weight]) -> None:
        self._base = tensors

    def hold_base(self, step: int, tensors: Tensors) -> None:
        self._unwritten = step, tensors

    def base(self, name: str) -> torch.Tensor:
        if unwritten := self._unwritten:
            return unwritten[1][name]
        try:
            return self._read(self._base[name])
        except ChangedError:  # files get touched, to save them from a cluster's purge
            found = find_base(self._folder, limits.STEP, self._share)
            if not found or found[0] != self._run:
                raise EmacliError("its base snapshot is gone. Is another job recording into this folder?") from None
            self._base = found[1]
            return self._read(self._base[name])

    @staticmethod
    def _read(weight: Weight) -> torch.Tensor:
        tensor = host_tensor(weight.shape, getattr(torch, weight.dtype.name))
        if tensor.numel():
            with reading():
                Gatherer(weight).read(0, math.prod(weight.shape), _bytes(tensor))
        return tensor

    def write_base(self) -> None:
        if self._unwritten:
            step, tensors = self._unwritten
            share = self._share
            record = {"shapes": share.shapes, "buffers": sorted(share.buffers), "extras": share.extras}
            path = self._write(step, "base", record, {WEIGHTS: tensors})
            with reading():
                self._base = dict(read_part(Place(str(path))).terms.get(WEIGHTS, {}))
            self._unwritten = None

    def write_interval(self, ended: Ended, report: Callable[[str, Exception], None]) -> None:
        """The tail goes first, so that a reader always finds the one that belongs to the newest interval."""
        self.write_base()
        step, means = ended.step, ended.terms["mean"]
        trained = means.keys() - self._share.buffers
        remainders = self._subtract_base(means, ended.weights)
        terms = {
            term: {name: tensor for name, tensor in tensors.items() if _has_any(tensor)}
            for term, tensors in (ended.terms | {"remainder": remainders}).items()
        }
        curves: Curves = {
            term: {
                "interval": step,
                "less": "base" if term == "mean" else "mean",
                "scale": SCALE,
                "weights": [*weights],
            }
            for term, weights in ended.moments.terms.items()
        }
        curves["remainder"] = {"interval": step, "completes": "mean"}
        details = {f"{term}-{step}": (curves.pop(term), terms.pop(term)) for term in IN_TAIL if term in curves}
        details, self._details = self._details | details, details
        if ended.has_tail:
            weights = {name: tensor for name, tensor in ended.weights.items() if name in trained}
            record = {"terms": {term: curve for term, (curve, _) in details.items()}}
            try:
                self._write(
                    step, "tail", record, {WEIGHTS: weights} | {term: own for term, (_, own) in details.items()}
                )
            except (OSError, EmacliError) as error:
                report(f"the newest weights, of step {step:,}, were not saved", error)
        # The others may have to be copied from an interval that is no longer the newest, so each keeps its own.
        terms[WEIGHTS] = {name: tensor for name, tensor in ended.weights.items() if name not in trained}
        self._write(
            step, "interval", {"first": ended.interval.first, "steps": ended.interval.steps, "terms": curves}, terms
        )
        self._remove_tails(before=step)

    def _subtract_base(self, means: Tensors, weights: Tensors) -> Tensors:
        """Turns the means into what is stored, and drops unchanged weights. Returns the remainders of rounding."""
        remainders = {}
        for name, tensor in list(weights.items()):
            base = self.base(name)
            if name in means:
                exact = means[name].sub_(base.to(means[name].dtype)).mul_(SCALE)
                if not all(own.sum().isfinite() or own.isfinite().all() for own in (tensor, exact)):
                    raise BadValuesError(f"'{name}' holds NaN, an infinity or nearly one")
                if stored_type(exact, name in self._share.buffers or tensor.is_complex()) is torch.float16:
                    means[name] = to_host(exact, torch.float16)
                    remainders[name] = to_host(exact.sub_(means[name]), torch.float16)
            if tensor.dtype is base.dtype and _is_same(tensor, base):
                del weights[name]
        return remainders

    def _remove_tails(self, before: int) -> None:
        for label, places in snapshot_files(Place(str(self._folder))).items():
            for place in places if label.kind == "tail" and label.step < before else ():
                if place.name == label.file_name(self._rank) or (label.ranks != self._ranks and not self._rank):
                    Path(place.path).unlink(missing_ok=True)

    def _write(self, step: int, kind: Kind, record: dict[str, Any], terms: dict[str, Tensors]) -> Path:
        label = Label(step, kind, self._ranks)
        path = self._folder / label.file_name(self._rank)
        tensors = [(f"{term}/{name}", tensor) for term, own in terms.items() for name, tensor in own.items()]
        tensors.sort(key=lambda pair: -pair[1].element_size())  # which keeps each one aligned
        slots = [(key, Slot([key], tuple(tensor.shape), DTYPES[tensor.dtype])) for key, tensor in tensors]
        metadata = metadata_of(label, self._rank, {"run": self._run, **record, **self._share.record})
        with Stage(path) as stage:
            if path.exists():
                raise EmacliError(f"{path} exists already. Is another job recording into this folder?")
            data = (_bytes(tensor).data for _, tensor in tensors if tensor.numel())
            _write_through(stage.path, [header_of(slots, metadata), *data], stays_cached=kind == "base")
            stage.publish()
        return path


def _write_through(path: Path, pieces: list[Any], stays_cached: bool) -> None:
    """Gigabytes that nobody reads soon would push the training's data out of the page cache."""
    with path.open("wb") as file:
        synced = 0
        for number, piece in enumerate(pieces, 1):
            file.write(piece)
            if file.tell() - synced > SYNCED_BYTES or number == len(pieces):
                file.flush()
                os.fsync(file.fileno())
                if hasattr(os, "posix_fadvise") and not stays_cached:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                synced = file.tell()


def _bytes(tensor: torch.Tensor) -> Any:
    return tensor.reshape(-1).view(torch.uint8).numpy()


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not a.numel():
        return True
    ours, theirs = (own.reshape(-1).view(torch.uint8) for own in (a, b))
    return ours[:PEEK].equal(theirs[:PEEK]) and ours.equal(theirs)


def _has_any(tensor: torch.Tensor) -> bool:
    flat = tensor.reshape(-1)
    return bool(flat[:PEEK].any() or flat.any())
