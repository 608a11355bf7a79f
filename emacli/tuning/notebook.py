"""What `tune` keeps beside its output: each score as soon as it is known, and what each evaluation printed."""

import json
from pathlib import Path

from emacli.base.answers import Change
from emacli.base.errors import EmacliError
from emacli.base.spelling import option
from emacli.formats.sidecars import read_mapping
from emacli.storage.places import Place
from emacli.storage.staging import write_file
from emacli.tuning.reading import Reading

FORMAT = 1


class Notebook:
    def __init__(self, output: Path, resume: bool) -> None:
        self.folder = output.with_name(output.name + ".scores")
        self._path = self.folder / "scores.json"
        self._entries: dict[str, dict[str, object]] = {}
        if self.folder.exists() and not self._path.is_file():
            raise EmacliError(
                f"{self.folder}: tune keeps its scores here, but did not make it. Choose another {option('output')}"
            )
        self.known: dict[str, Reading] = {}
        if resume and self._path.exists():
            try:
                self._entries = read_mapping(Place(str(self._path)))["scores"]
                self.known = {key: Reading(float(str(own["score"]))) for key, own in self._entries.items()}
            except (EmacliError, KeyError, TypeError, ValueError, AttributeError):
                raise EmacliError(
                    f"{self._path}: it is damaged. Without {option('resume', True)}, everything is scored again",
                    Change("score everything again", {"resume": None}),
                ) from None

    def add(self, key: str, name: str, reading: Reading) -> None:
        self.known[key], self._entries[key] = reading, {"candidate": name, "score": reading.score}
        self._save()

    def log(self, label: str) -> Path:
        """Where an evaluation's output goes."""
        if not self._path.exists():
            self._save()
        return self.folder / f"{label}.log"

    def _save(self) -> None:
        self.folder.mkdir(0o700, exist_ok=True)  # an evaluation may print anything
        write_file(self._path, json.dumps({"format": FORMAT, "scores": self._entries}, indent=1).encode())
