"""A recorder's folder as a whole: its base, and each later snapshot joined from its ranks."""

from dataclasses import dataclass
from typing import Any

from emacli.base.errors import ChangedError, DamagedError, EmacliError
from emacli.base.threads import map_ahead
from emacli.formats.containers import interpreting
from emacli.formats.recording import WEIGHTS, Label, Part, joined_base, joined_terms, read_part, snapshot_files
from emacli.storage.places import Place
from emacli.storage.sources import Source
from emacli.tensors.table import Layout, Table


@dataclass(eq=False)
class Save:
    place: Place  # of its first file
    step: int
    record: dict[str, Any]
    files: list[Source]
    tables: dict[str, Table]  # by term; one in which nothing changed has none
    problem: str | None = None  # why it is not part of the run


class RecordedRun:
    def __init__(self, folder: Place) -> None:
        self.folder, self.files = folder, snapshot_files(folder)
        self.layouts: list[Layout] = []
        self._saves: dict[Label, Save] = {}
        bases = self.labels("base")
        if len(bases) > 1:
            raise EmacliError(f"{folder}: it holds the first snapshots of several runs. Give each run its own folder")
        if not bases or len(self.files[bases[0]]) < bases[0].ranks:
            raise DamagedError(f"{folder}: its base snapshot is missing or incomplete, and the others depend on it")
        with interpreting(folder):
            parts = self._parts(bases[0])
            tables = {WEIGHTS: Table(joined_base(parts), self.layouts)}
            self.buffers = frozenset(name for part in parts for name in part.record["buffers"])
            self.extras = [str(name) for part in parts for name in part.record["extras"]]
        self.base = self._save(bases[0], parts, tables)
        self._base_tensors = tables[WEIGHTS].tensors()
        for label in self.labels("tail"):  # at once, before the training can replace them
            try:
                self.read([label])
            except (FileNotFoundError, ChangedError):
                del self.files[label]

    def labels(self, kind: str) -> list[Label]:
        return [label for label in self.files if label.kind == kind]

    def newest_first(self) -> list[Save]:
        """Everything, after the base, which every average needs."""
        return [self.base, *self.read([label for label in reversed(self.files) if label.kind != "base"])]

    def read(self, labels: list[Label]) -> list[Save]:
        unread = [label for label in labels if label not in self._saves]
        with interpreting(self.folder):
            each = map_ahead(self._parts, unread, 16) if self.folder.remote else map(self._parts, unread)
            for label, parts in zip(unread, each, strict=True):
                problem = self._problem(label, parts)
                terms = {} if problem else joined_terms(parts, self._base_tensors)
                self._saves[label] = self._save(label, parts, {k: Table(own, self.layouts) for k, own in terms.items()})
                self._saves[label].problem = problem
        return [self._saves[label] for label in labels]

    def _parts(self, label: Label) -> list[Part]:
        return sorted(map(read_part, self.files[label]), key=lambda part: part.record["rank"])

    def _save(self, label: Label, parts: list[Part], tables: dict[str, Table]) -> Save:
        record = {key: value for key, value in parts[0].record.items() if key in ("run", "first", "steps", "terms")}
        return Save(self.files[label][0], label.step, record, [part.source for part in parts], tables)

    def _problem(self, label: Label, parts: list[Part]) -> str | None:
        if any(part.record["run"] != self.base.record["run"] for part in parts):
            return "it is from another run"
        if len(parts) < label.ranks:
            return f"only {len(parts)} of its {label.ranks} ranks have written it"
        if any(part.record.get(key) != parts[0].record.get(key) for part in parts for key in ("steps", "terms")):
            return "its ranks recorded different steps"
        return None
