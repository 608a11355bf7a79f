"""A run that is described once, with its weights kept in memory."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Unpack

from emacli.base.errors import EmacliError, UsageError
from emacli.base.text import byte_size, counted
from emacli.engine.devices import named_device
from emacli.engine.pace import cores, host_memory
from emacli.engine.ranks import Team
from emacli.inputs.opening import recording_in
from emacli.inputs.reader import Reader
from emacli.manifest import WeightSet
from emacli.pipeline.calls import call, paths
from emacli.recognise.description import Description
from emacli.recognise.discover import Discovered, Found, discover
from emacli.recognise.explanation import Explanation
from emacli.recognise.series import scan
from emacli.settings.options import Paths, ReadOptions, checked
from emacli.settings.parse import parse_settings
from emacli.settings.records import Given, size_in_bytes
from emacli.storage.locate import locate
from emacli.storage.places import Place
from emacli.tensors.copies import HostMemory, Packing
from emacli.tensors.records import Storage, Tensor, Weight
from emacli.tensors.table import Layout, Table


class LoadedRun(Discovered):
    """What `load` returns. It goes wherever inputs do."""

    device: str = "cpu"
    bytes: int = 0  # in memory
    bytes_left: int = 0  # that did not fit, and are read at each use

    def __repr__(self) -> str:
        rest = f", {byte_size(self.bytes_left)} left on disk" if self.bytes_left else ""
        saves = len(self.recording.labels("interval") if self.recording else self.found)
        return f"<LoadedRun of {counted(saves, 'save')}: {byte_size(self.bytes)} on {self.device}{rest}>"


def load(
    inputs: Paths, *, device: object = "cpu", memory: int | str | None = None, **options: Unpack[ReadOptions]
) -> LoadedRun:
    """Describe a run once, and keep its weights on `device` for later calls, which then read no file.

    `memory` bounds what is kept, by default to half of the device's. The newest saves come first, and the rest streams.
    The options become the defaults of those calls.

        run = emacli.load("run", device="cuda")
        emacli.average(run, model, sigma_rel=0.1)
    """
    with call() as current:
        sources, given = paths(inputs), checked(options, ReadOptions)
        current.remember("load", sources, None, given, device=device, memory=memory)
        settings = parse_settings({**given, "device": device})
        reader = Reader(settings, "file")
        run = _described(sources, reader, given)
        recording = run.recording
        run.device = named_device(str(device).replace("auto", "cpu"), Team())
        room = _room(run.device) if memory is None else size_in_bytes("memory", memory)
        layouts: list[Layout] = []
        for save in recording.newest_first() if recording else ():
            for term, table in save.tables.items():
                tensors = table.tensors()
                copies = _keep(run, room, tensors.values(), save.place.path)
                save.tables[term] = Table(
                    {name: copies.get(own.identity, own) for name, own in tensors.items()}, layouts
                )
        members = [] if recording else scan([run], reader, Explanation(), keeps_results=True).members
        used = {item.place: item for item in reader.keeping_descriptions([member.found for member in members])}
        run.found = [used.get(item.place, item) for item in run.found]  # with the roles that were measured
        for description, weights in _by_need(list(used.values()), reader):
            missing = (own for own in weights.tensors.values() if own.identity not in description.copies)
            description.copies |= _keep(run, room, missing, description.place.path)
    return run


def load_description(inputs: Paths) -> LoadedRun:
    """A run whose weights all stay on disk."""
    with call():
        return _described(paths(inputs), Reader(parse_settings({}), "file"), {})


def _described(sources: list[str | Place], reader: Reader, given: Given) -> LoadedRun:
    explanation, places = Explanation(), list(map(locate, sources))
    recording = recording_in(places)
    found = [] if recording else reader.keeping_descriptions(discover(places, reader.folders, explanation))
    run = LoadedRun(sources, found, explanation, given)
    run.recording = recording
    return run


def _by_need(found: list[Found], reader: Reader) -> Iterator[tuple[Description, WeightSet]]:
    """The set that gets averaged, newest first. Then the others, which serve as stored averages and as evidence."""
    descriptions = [item.description for item in found if item.description]
    steps = {id(own): (*own.steps.values(), own.epoch or 0)[0] for own in descriptions}
    descriptions = sorted(descriptions, key=lambda own: steps[id(own)])[::-1]
    seen = set()
    for is_first in (True, False):
        for description in descriptions:
            names = [reader.source] if is_first else [own.name for own in description.sets]
            for name in names:
                with suppress(EmacliError):  # the call that needs this set will say why it cannot be used
                    weights = reader.chosen(description, name)
                    if (id(description), weights.name) not in seen:
                        seen.add((id(description), weights.name))
                        yield description, weights


def _keep(run: LoadedRun, room: int, weights: Iterable[Weight], name: str) -> dict[object, Tensor]:
    """Copies of them all, by the identity of the originals, or of none if they do not fit."""
    packing = Packing(weights)
    if not packing.size or run.bytes + packing.size > room:
        run.bytes_left += packing.size
        return {}
    run.bytes += packing.size
    return _copied(packing, name, run.device)


def _copied(packing: Packing, name: str, device: str) -> dict[object, Tensor]:
    data = packing.read(max(4, cores()))
    if device != "cpu":
        from emacli.formats.live import uploaded

        return packing.tensors(*uploaded(name, data, device))
    memory = HostMemory(name, data)
    return packing.tensors(Storage(memory, 0, memory.size), memory.address)


def _room(device: str) -> int:
    """Half, since the model and its evaluation need memory too."""
    if device != "cpu":
        from emacli.engine.gpu.cuda import free_memory

        return free_memory(device) // 2
    if (size := host_memory()) is None:
        raise UsageError("load needs memory=... on this system, such as memory='8GB'")
    return size // 2
