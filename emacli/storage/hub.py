"""`hf://`: huggingface_hub's file system, with each branch pinned to the commit at which it was first seen."""

import threading
from urllib.parse import quote

from huggingface_hub import HfFileSystem, __version__, constants, hf_raise_for_status, parse_hf_uri
from huggingface_hub.errors import HfUriError
from huggingface_hub.hf_file_system import HfFileSystemResolvedRepositoryPath
from huggingface_hub.utils import build_hf_headers, http_backoff

from emacli.base.errors import RequestError

# It is often there without the extra that demands this. Threads could see an older one's listings half filled.
if tuple(map(int, __version__.split(".")[:2])) < (2, 3):
    raise ImportError("huggingface_hub is too old")


class Hub(HfFileSystem):  # type: ignore[misc]
    cachable = False  # the next call must see new commits

    def __init__(self, **settings: object) -> None:
        super().__init__(**settings | {"max_workers": 1})  # a pool of threads would keep Ctrl-C waiting
        self._commits: dict[tuple[str, str, str], str] = {}
        self._lock = threading.Lock()

    def resolve_path(self, path: str, revision: str | None = None) -> HfFileSystemResolvedRepositoryPath:
        """Every listing and read starts here. Requests carry the commit, and names stay as the user wrote them."""
        try:
            uri = parse_hf_uri(f"hf://{path}")
        except HfUriError:
            raise FileNotFoundError(path) from None
        if uri.is_bucket:
            raise RequestError("emacli reads the Hub's repositories, not its buckets. Download the files first")
        commit = self._commit(uri.type, uri.id, uri.revision or constants.DEFAULT_REVISION)
        resolved = HfFileSystemResolvedRepositoryPath(uri.type, uri.id, commit, uri.path_in_repo)
        resolved.root = path.rstrip("/").removesuffix(uri.path_in_repo).rstrip("/")
        return resolved

    def cat_file(self, path: str, start: int, end: int) -> bytes:
        return super().cat_file(path, start, end, cache_type="none")  # the default reads megabytes ahead

    def _commit(self, repo_type: str, repo_id: str, branch: str) -> str:
        if constants.HF_HUB_OFFLINE:
            raise RequestError("HF_HUB_OFFLINE is set. Unset it, or name the downloaded files")
        with self._lock:
            if (repo_type, repo_id, branch) not in self._commits:
                # HfApi.repo_info asks the same, but gives up at the first 429 or 5xx.
                url = f"{self.endpoint}/api/{repo_type}s/{repo_id}/revision/{quote(branch, safe='')}"
                headers = build_hf_headers(token=self.token)
                response = http_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_ETAG_TIMEOUT)
                hf_raise_for_status(response)
                self._commits[repo_type, repo_id, branch] = response.json()["sha"]
            return self._commits[repo_type, repo_id, branch]
