"""Writes one rank's snapshots, and reads back the base that they are differences from."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from emacli.base.errors import BadValuesError, EmacliError
from emacli.formats.layout import Slot
from emacli.formats.live import DTYPES
from emacli.formats.recording import WEIGHTS, Kind, Label, metadata_of, read_part, snapshot_files
from emacli.formats.safetensors import header_of
from emacli.recording.moments import Interval, Moments
from emacli.recording.share import Share, Tensors
from emacli.recording.sums import SCALE, narrowed
from emacli.storage.places import Place
from emacli.storage.sources import reading
from emacli.storage.staging import Stage
from emacli.tensors.gather import Gatherer
from emacli.tensors.records import Weight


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
        self._curvatures: list[tuple[str, dict[str, Any], Tensors]] = []

    def adopt_base(self, tensors: dict[str, Weight]) -> None:
        self._base = tensors

    def hold_base(self, step: int, tensors: Tensors) -> None:
        self._unwritten = step, tensors

    def base(self, name: str) -> torch.Tensor:
        if unwritten := self._unwritten:
            return unwritten[1][name]
        weight = self._base[name]
        tensor = torch.empty(weight.shape, dtype=getattr(torch, weight.dtype.name), device="cpu")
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
        terms, weights, step = ended.terms, ended.weights, ended.step
        for name, tensor in list(weights.items()):
            base = self.base(name)
            if name in terms["mean"]:
                if not tensor.sum().isfinite() and not tensor.isfinite().all():
                    raise BadValuesError(f"'{name}' holds NaN or an infinity")
                difference = terms["mean"][name].sub_(base.to(terms["mean"][name].dtype)).mul_(SCALE)
                terms["mean"][name] = narrowed(difference, name in self._share.buffers or tensor.is_complex())
            if tensor.dtype is base.dtype and _is_same(tensor, base):
                del weights[name]
        terms = {term: {name: own for name, own in each.items() if _has_any(own)} for term, each in terms.items()}
        curves = {
            term: {
                "interval": step,
                "less": "base" if term == "mean" else "mean",
                "scale": SCALE,
                "weights": own.tolist(),
            }
            for term, own in ended.moments.terms.items()
        }
        if "curvature" in terms:
            newest = (f"curvature-{step}", curves.pop("curvature"), terms.pop("curvature"))
            self._curvatures = [*self._curvatures[-1:], newest]
        trained = {name: weights.pop(name) for name in list(weights) if self._is_trained(name, ended)}
        if ended.has_tail:
            try:
                record: dict[str, Any] = {"terms": {term: curve for term, curve, _ in self._curvatures}}
                self._write(step, "tail", record, {WEIGHTS: trained} | {term: own for term, _, own in self._curvatures})
            except (OSError, EmacliError) as error:
                report(f"the newest weights, of step {step:,}, were not saved", error)
        record = {"first": ended.interval.first, "steps": ended.interval.steps, "terms": curves}
        self._write(step, "interval", record, terms | {WEIGHTS: weights})
        self._remove_tails(before=step)

    def _is_trained(self, name: str, ended: Ended) -> bool:
        """The others may have to be copied from an interval that is no longer the newest, so each keeps its own."""
        return name in ended.terms["mean"] and name not in self._share.buffers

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
            with stage.path.open("wb") as file:
                file.write(header_of(slots, metadata))
                file.writelines(_bytes(tensor).data for _, tensor in tensors if tensor.numel())
                file.flush()
                os.fsync(file.fileno())
            stage.publish()
        return path


def _bytes(tensor: torch.Tensor) -> Any:
    return tensor.reshape(-1).view(torch.uint8).numpy()


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return not a.numel() or torch.equal(*(own.reshape(-1).view(torch.uint8) for own in (a, b)))


def _has_any(tensor: torch.Tensor) -> bool:
    """A tensor that has moved nearly always shows it in its first values."""
    flat = tensor.reshape(-1)
    return bool(flat[:64].any() or flat.any())
