"""What a report says of the weights, whatever the coefficients."""

from dataclasses import replace

import numpy as np

from emacli.engine.arithmetic import Stat
from emacli.manifest import Model
from emacli.plan.tensors import Entry
from emacli.profiles.schedules import Floats
from emacli.report.schema import SetInfo, TensorInfo
from emacli.report.sets import set_info


class Contents:
    """It holds no tensor, so a report that lists its tensors on demand keeps no input alive."""

    def __init__(self, entries: list[Entry], model: Model) -> None:
        self.trainer, self.left_out = model.trainer, model.left_out
        self._sets = list(map(set_info, model.sets))
        wholes: dict[Entry, int] = {}  # a tensor that is written in pieces is reported once
        self._rows = [wholes.setdefault(own.window.whole if own.window else own, len(wholes)) for own in entries]
        self._stored_names = model.weights.stored or model.weights.wrapped
        self._tensors = [(e.names, e.source_name, e.shape, e.dtype, e.action, e.is_bucket) for e in wholes]

    def sets(self) -> list[SetInfo]:
        return [replace(info, dtypes=list(info.dtypes)) for info in self._sets]

    def tensors(self, stats: Floats | None, copies_statistics: bool) -> list[TensorInfo]:
        """`stats` has a row for each entry."""
        changes = [None] * len(self._tensors) if stats is None else self._relative_changes(stats)
        infos = []
        for (names, source, shape, dtype, action, is_bucket), change in zip(self._tensors, changes, strict=True):
            is_copied = action == "copy" or (action == "statistic" and copies_statistics)
            stored_name, done = self._stored_names.get(source, source), "copy" if is_copied else "average"
            shown = None if is_copied or is_bucket else change
            infos += [TensorInfo(name, stored_name, list(shape), dtype.name, done, shown) for name in names]
        return infos

    def _relative_changes(self, stats: Floats) -> list[float]:
        distances, norms = (np.bincount(self._rows, stats[:, stat]) for stat in (Stat.DISTANCE, Stat.NEWEST))
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.sqrt(distances / np.maximum(norms, distances / 1e12))
        return np.nan_to_num(ratios, posinf=1e6).round(9).tolist()
