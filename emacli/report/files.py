"""`--report FILE`."""

from pathlib import Path

from emacli.base.errors import EmacliError, UsageError
from emacli.report.schema import Result
from emacli.settings.options import PathLike
from emacli.storage.staging import try_writing, write_file

# Text near the start of every report, by which an earlier one is known and may be replaced.
SIGNATURES = {".json": b'"emacli_version"', ".html": b'name="generator" content="emacli'}


def check_report(path: PathLike | None) -> None:
    """Refuse before the work is done, not after."""
    if path is None:
        return
    file = Path(path).expanduser()
    signature = SIGNATURES.get(file.suffix.lower())
    if signature is None:
        raise UsageError(f"--report {file}: expected a name ending in .html or .json")
    if file.is_dir():
        raise EmacliError(f"--report {file}: it is a folder")
    if file.exists() and file.stat().st_size:
        with file.open("rb") as existing:
            if signature not in existing.read(512):
                raise EmacliError(f"--report {file}: it exists and is not an emacli report, so it is not replaced")
    try_writing(file)


def write_report(result: Result, path: PathLike | None) -> None:
    if path is None:
        return
    if Path(path).suffix.lower() == ".json":
        text = result.to_json() + "\n"
    else:
        from emacli.report.page import render

        text = render(result)
    write_file(Path(path).expanduser(), text.encode(errors="backslashreplace"))
