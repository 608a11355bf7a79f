"""Few and large requests in the place of many small reads."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from emacli.base.threads import in_background
from emacli.storage.sources import Source

T = TypeVar("T")
REQUEST = 8 << 20  # bytes; by now a request's delay matters less than keeping several in flight
GAP = 64 << 10  # bytes that nobody wants, but that cost less than another request
AHEAD = 4  # requests


def merged(ranges: Iterable[tuple[int, int, T]]) -> Iterator[tuple[int, int, list[tuple[int, int, T]]]]:
    """Group the ranges of one source, each a start, an end and a label, into requests."""
    start, end = 0, 0
    group: list[tuple[int, int, T]] = []
    for item in sorted(ranges, key=lambda item: item[0]):
        if group and (item[0] > end + GAP or item[1] > start + REQUEST):
            yield start, end, group
            group = []
        start, end = (start, max(end, item[1])) if group else item[:2]
        group.append(item)
    if group:
        yield start, end, group


class ReadAhead(Source):
    """For one reader that goes forwards through a whole source."""

    def __init__(self, source: Source) -> None:
        self.name, self.size, self._source = source.name, source.size, source
        self._blocks: dict[int, Future[bytes]] = {}

    def read_into(self, offset: int, view: memoryview) -> None:
        while view:
            first = offset - offset % REQUEST
            starts = range(max(0, first - REQUEST), min(self.size, first + AHEAD * REQUEST), REQUEST)  # windows overlap
            self._blocks = {start: self._blocks.get(start) or self._request(start) for start in starts}
            part = memoryview(self._blocks[first].result())[offset - first :][: len(view)]
            view[: len(part)] = part
            view, offset = view[len(part) :], offset + len(part)

    def _request(self, start: int) -> Future[bytes]:
        return in_background(self._source.read, start, min(REQUEST, self.size - start))
