"""`--report FILE`."""

from pathlib import Path
from typing import TYPE_CHECKING

from emacli.base.errors import EmacliError, UsageError
from emacli.base.spelling import option
from emacli.report.schema import Result
from emacli.settings.options import PathLike
from emacli.storage.locate import locate_output
from emacli.storage.places import Place
from emacli.storage.sources import reading
from emacli.storage.staging import try_writing, write_file
from emacli.storage.urls import is_url

if TYPE_CHECKING:
    from emacli.storage.remote import RemotePlace

# Text near the start of every report, by which an earlier one is known and may be replaced.
SIGNATURES = {".json": b'"emacli_version"', ".html": b'name="generator" content="emacli'}


def check_report(path: PathLike | None) -> None:
    """Refuse before the work is done, not after."""
    if path is None:
        return
    bucket = _bucket(path)
    file = bucket or Place(str(Path(path).expanduser()))
    signature = SIGNATURES.get(Path(file.name).suffix.lower())
    if signature is None:
        raise UsageError(f"{option('report', str(file))}: expected a name ending in .html or .json")
    if file.is_folder:
        raise EmacliError(f"{option('report', str(file))}: it is a folder")
    if file.exists() and (earlier := file.open()).size:
        with reading():
            if signature not in earlier.read(0, min(earlier.size, 512)):
                raise EmacliError(
                    f"{option('report', str(file))}: it exists and is not an emacli report, so it is not replaced"
                )
    if bucket:
        from emacli.storage.uploading import try_uploading

        try_uploading(bucket, is_folder=False)
    else:
        try_writing(Path(file.path))


def write_report(result: Result, path: PathLike | None) -> None:
    if path is None:
        return
    if Path(path).suffix.lower() == ".json":
        text = result.to_json() + "\n"
    else:
        from emacli.report.page import render

        text = render(result)
    data = text.encode(errors="backslashreplace")
    if bucket := _bucket(path):
        bucket.put(data)
    else:
        write_file(Path(path).expanduser(), data)


def _bucket(path: PathLike) -> "RemotePlace | None":
    return locate_output(path, "report") if isinstance(path, str) and is_url(path) else None
