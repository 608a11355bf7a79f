"""Describes each checkpoint, and keeps only what a series needs of it."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from emacli.conventions import progress
from emacli.conventions.contents import Contents, describe
from emacli.conventions.filenames import ALIAS
from emacli.conventions.groups import is_named_as_average
from emacli.conventions.hints import Hints
from emacli.conventions.names import is_average_name
from emacli.conventions.sets import NOT_STARTED, WeightSet
from emacli.errors import DamagedError, EmacliError, NoCheckpointsError, NoWeightsError, UnfinishedError
from emacli.formats.checkpoints import has_number, interpreting
from emacli.formats.files import stem
from emacli.notes import Notes
from emacli.options import AverageOptions, globs, has_stored_profile, has_time_profile
from emacli.records import number
from emacli.series.discover import Found
from emacli.series.table import Layout, Table
from emacli.storage.places import Place
from emacli.storage.sources import Source
from emacli.text import listing, natural_key


@dataclass(eq=False)
class Save:
    """One checkpoint of a series."""

    found: Found
    format: str
    files: list[Source]
    hints: Hints
    recorded_step: int | None
    epoch: float | None
    metric: float | None
    recipe: dict[str, Any] | None
    adapter: dict[str, Any]  # a LoRA's rank and alpha, where its config or metadata states them
    has_trainer_state: bool
    positions: list[int]  # on the command line, with those of its repeats
    inputs: list["Input"] = field(default_factory=list)
    step: int | None = None  # on the series' clock
    side_file: bool = False  # named as the EMA of its neighbours
    refusal: EmacliError | None = None  # raised if it is selected

    @property
    def place(self) -> Place:
        return self.found.place

    def __str__(self) -> str:
        return self.place.path


@dataclass(eq=False)
class Input:
    """One weight set of one checkpoint: one term of the sum."""

    save: Save
    name: str
    location: str
    table: Table
    is_average: bool = False
    index: int = 0  # among the stored profiles
    own_step: int | None = None
    decay: float | None = None

    @property
    def step(self) -> int | None:
        return self.save.step if self.own_step is None else self.own_step

    def __str__(self) -> str:
        return f"{self.save} ({self.name})" if len(self.save.inputs) > 1 else str(self.save)


class Library:
    """Reads saves, and holds the full description of the latest one only."""

    def __init__(self, options: AverageOptions, notes: Notes, default_source: str | None = None) -> None:
        self._options, self._notes, self._source = options, notes, options.get("source", default_source)
        self._layouts: list[Layout] = []
        self._held: tuple[Save, Contents] | None = None
        self.files: list[Source] = []  # of every checkpoint seen, used or not; none may be overwritten

    def contents(self, save: Save) -> Contents:
        if self._held is None or self._held[0] is not save:
            contents = describe(save.place, globs(self._options.get("frozen")))
            for file in save.files:
                file.check_unchanged()
            self._held = (save, contents)
        return self._held[1]

    def weights(self, input: Input) -> WeightSet:
        contents = self.contents(input.save)
        source = input.name if contents.named(input.name) else self._source
        return contents.choose(source, self._options.get("module"))

    def read(self, found: list[Found]) -> list[Save]:
        """In the order given. What a folder or pattern brought in is left out if it is not a finished checkpoint."""
        side_files = _side_files(found)
        saves, missing = [], []
        # The newest is most likely last in natural order, and then it need not be described twice.
        order = sorted(enumerate(found), key=lambda pair: natural_key(pair[1].place.path))
        last = next((item for _, item in reversed(order) if has_number(item.place.name)), None)
        for (position, item), described in zip(order, self._describe([item for _, item in order]), strict=True):
            try:
                if isinstance(described, EmacliError):
                    raise described
                saves.append(self._save(position, item, described, side_files))
            except NoWeightsError as error:
                missing.append((item, error, isinstance(described, Contents) and bool(described.sets)))
            except DamagedError as error:
                newest = item is last or item is order[-1][1] or ALIAS.search(item.place.name)
                if item.run is None or not (newest or isinstance(error, UnfinishedError)):
                    raise
                self._notes.warn(f"left out a checkpoint that is still being written, or damaged. {error}")
        for item, refusal, has_models in missing:
            # With --source ema, raw files are passed over only where their EMA lies in side files.
            if not saves or item.named or (has_models and not side_files):
                raise refusal
        if missing:
            self._notes.note(f"left out files without the weights asked for: {listing(m[0].place for m in missing)}")
        if not saves:
            raise NoCheckpointsError(
                f"{found[0].run}: no finished checkpoint in this folder. {self._notes.warnings[-1]}"
            )
        return sorted(saves, key=lambda save: save.positions)

    def _describe(self, found: list[Found]) -> Iterator[Contents | EmacliError]:
        def attempt(item: Found) -> Contents | EmacliError:
            try:
                return describe(item.place, globs(self._options.get("frozen")))
            except EmacliError as error:
                return error

        if not any(item.place.remote for item in found):
            yield from map(attempt, found)
            return
        with ThreadPoolExecutor(8) as pool:  # in batches, so that few full descriptions are alive at once
            for at in range(0, len(found), 8):
                yield from pool.map(attempt, found[at : at + 8])

    def _save(self, position: int, item: Found, contents: Contents, side_files: set[Found]) -> Save:
        side_file = item in side_files
        checkpoint, name = contents.checkpoint, self._options.get("metric")
        if checkpoint.recipe is None or item.named:
            self.files += checkpoint.files
        with interpreting(item.place):
            metric = progress.metric(checkpoint, name) if name else None
        save = Save(
            item,
            checkpoint.format,
            checkpoint.files,
            contents.hints,
            contents.step,
            contents.epoch,
            metric,
            checkpoint.recipe,
            _adapter_settings(contents),
            "trainer_state" in checkpoint.beside,
            [position],
        )
        try:
            sets = self._sets(contents, side_file)
        except EmacliError as refusal:
            # Early checkpoints may lack the EMA, which matters only if they are selected.
            selective = any(name in self._options for name in ("last", "from_step", "start_step", "best"))
            is_result = checkpoint.recipe is not None and not item.named
            if not ((selective and not side_files) or is_result) or not contents.named("raw"):
                raise
            sets, save.refusal = [contents.choose("raw")], refusal
        for weights in sets:
            table = Table(weights.tensors, self._layouts)
            index = contents.hints.profile_index or weights.index
            step, decay = contents.step_of(weights), contents.decay_of(weights)
            save.inputs.append(
                Input(save, weights.name, weights.location, table, weights.is_average, index, step, decay)
            )
        save.side_file = side_file and len(contents.sets) == 1 and checkpoint.recipe is None
        self._held = (save, contents)
        return save

    def _sets(self, contents: Contents, side_file: bool) -> list[WeightSet]:
        options = self._options
        source, module = self._source, options.get("module")
        vouched = side_file or "source" in options
        if source == "ema" and vouched and len(contents.sets) == 1 and is_named_as_average(contents.checkpoint):
            source = None
        stated = contents.hints.sigma_rels and has_time_profile(options)
        if source is None and contents.averages and (stated or has_stored_profile(options)):
            # The raw weights come last, so that counters and statistics are copied from them.
            names = [weights.name for weights in contents.averages if weights.problem != NOT_STARTED]
            return [
                contents.choose(name, module) for name in names + ["raw"] * bool(contents.named("raw") or not names)
            ]
        return [contents.choose(source, module)]


def _side_files(found: list[Found]) -> set[Found]:
    """Files named as an EMA, beside a series that is not. Otherwise the word is part of the run's name."""
    marked = {item for item in found if is_average_name(stem(item.place.name))}
    numbers = {item: re.findall(r"\d+", item.place.name)[-1:] for item in found if not ALIAS.search(item.place.name)}
    others = [own for item, own in numbers.items() if own and item not in marked]
    return marked if len(others) > 1 or any(numbers.get(item) in others for item in marked) else set()


def _adapter_settings(contents: Contents) -> dict[str, Any]:
    config, metadata = contents.checkpoint.beside.get("adapter", {}), contents.checkpoint.metadata
    settings = {name: config.get(name) for name in ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora")}
    settings |= {name: number(metadata.get(name)) for name in ("ss_network_dim", "ss_network_alpha")}
    embedded = re.findall(r'"([\w.]*(?:\br|lora_alpha))": ?([\d.]+)', metadata.get("lora_adapter_metadata", ""))
    return {name: value for name, value in (settings | dict(embedded)).items() if value is not None}
