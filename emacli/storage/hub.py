"""`hf://`: each repository of the Hugging Face Hub at the commit that it had when it was first asked for.

huggingface_hub's own driver follows the branch, keeps its listings for the life of the process, and reads megabytes
ahead of every range.
"""

import os
import re
import threading
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from fsspec import AbstractFileSystem
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers

from emacli.base.errors import RequestError
from emacli.storage.web import Web
from emacli.version import __version__

_PATH = re.compile(
    r"(?:(?P<kind>models|datasets|spaces)/)?+(?P<name>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<inner>.*))?"
)


class _Revision(NamedTuple):
    kind: str
    name: str
    revision: str


class Hub(AbstractFileSystem):  # type: ignore[misc]
    protocol = "hf"
    cachable = False

    def __init__(self, endpoint: str | None = None, token: str | None = None, **_: object) -> None:
        super().__init__()
        self._endpoint = (endpoint or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        self._web = Web(build_hf_headers(token=token, library_name="emacli", library_version=__version__))
        self._commits: dict[_Revision, str] = {}
        self._listings: dict[tuple[_Revision, str], dict[str, dict[str, Any]]] = {}
        self._lock = threading.Lock()

    def ls(self, path: str, detail: bool = True, **_: object) -> list[Any]:
        if (own := self.info(path))["type"] == "file":
            return [own if detail else path]
        entries = [entry | {"name": f"{path}/{name}"} for name, entry in self._listing(*_parse(path)).items()]
        return entries if detail else [entry["name"] for entry in entries]

    def info(self, path: str, **_: object) -> dict[str, Any]:
        repository, inner = _parse(path)
        self._commit(repository)
        entry = {"type": "directory", "size": 0}
        folder, _slash, name = inner.rpartition("/")
        if inner and not (entry := self._listing(repository, folder).get(name, {})):
            raise FileNotFoundError(path)
        return entry | {"name": path}

    def walk(self, *arguments: Any, **options: Any) -> Any:
        """For patterns. By default it would pass over a folder whose listing fails."""
        return super().walk(*arguments, **options | {"on_error": "raise"})

    def cat_file(self, path: str, start: int, end: int) -> bytes:
        repository, inner = _parse(path)
        name = f"{repository.kind}/{repository.name}".removeprefix("models/")
        url = f"{self._endpoint}/{name}/resolve/{self._commit(repository)}/{quote(inner)}"
        return self._web.cat_file(url, start, end)

    def _commit(self, repository: _Revision) -> str:
        with self._lock:
            if repository not in self._commits:
                if constants.HF_HUB_OFFLINE:
                    raise RequestError("HF_HUB_OFFLINE is set. Unset it, or name the downloaded files")
                url = f"{self._api(repository)}/revision/{quote(repository.revision, safe='')}"
                self._commits[repository] = self._web.get_response(url).json()["sha"]
            return self._commits[repository]

    def _listing(self, repository: _Revision, folder: str) -> dict[str, dict[str, Any]]:
        if (repository, folder) not in self._listings:
            entries = {}
            url = f"{self._api(repository)}/tree/{self._commit(repository)}/{quote(folder, safe='')}".rstrip("/")
            while url:
                page = self._web.get_response(url)
                for entry in page.json():
                    own = {"type": entry["type"], "size": entry.get("size", 0), "blob_id": entry["oid"]}
                    entries[entry["path"].rpartition("/")[2]] = own
                url = page.links.get("next", {}).get("url", "")
            self._listings[repository, folder] = entries
        return self._listings[repository, folder]

    def _api(self, repository: _Revision) -> str:
        return f"{self._endpoint}/api/{repository.kind}/{repository.name}"


def _parse(path: str) -> tuple[_Revision, str]:
    """The repository, and the path in it."""
    if not (parts := _PATH.fullmatch(path)):
        raise FileNotFoundError(path)
    return _Revision(parts["kind"] or "models", parts["name"], unquote(parts["revision"] or "main")), parts[
        "inner"
    ] or ""
