"""Fuzzes the parsers with atheris: `python tests/fuzz.py SEEDS -max_total_time=300`.

The folder SEEDS is filled from the test corpus on first use. Any exception but a refusal is a finding.
"""

import io
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["emacli"]):
    import emacli
    import emacli.averaging
    import emacli.inspecting.inspect

SCRATCH = Path(tempfile.mkdtemp())
LARGEST_OUTPUT = 1 << 22


def seed(folder):
    """Whole files, and each zip's pickle by itself, since a mutated zip rarely passes its CRC."""
    folder.mkdir()
    with tarfile.open(Path(__file__).parent / "data" / "corpus.tar.xz") as archive:
        files = [(member.name, archive.extractfile(member).read()) for member in archive if "/run/" in member.name]
    for index, (name, data) in enumerate(files):
        if len(data) < 30_000 and not name.endswith((".json", ".py", ".distcp")):
            (folder / str(index)).write_bytes(b"M" * name.endswith(".metadata") + data)
            if data.startswith(b"PK"):
                members = zipfile.ZipFile(io.BytesIO(data))
                (folder / f"{index}-pickle").write_bytes(b"Z" + members.read(members.namelist()[0]))


def place(data):
    if data.startswith(b"M"):
        (SCRATCH / "dcp").mkdir(exist_ok=True)
        (SCRATCH / "dcp" / ".metadata").write_bytes(data[1:])
        for rank in (0, 1):
            (SCRATCH / "dcp" / f"__{rank}_0.distcp").write_bytes(bytes(1 << 17))
        return SCRATCH / "dcp"
    path = SCRATCH / "iter_5.pt"
    if data.startswith(b"Z"):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("a/data.pkl", data[1:])
            for key in range(80):
                archive.writestr(f"a/data/{key}", bytes(1024))
    else:
        path.write_bytes(data)
    return path


def exercise(data):
    path = place(data)
    try:
        emacli.inspect(path, tensors="*").to_json()
        for source, output in ((None, SCRATCH / "out.pt"), ("ema", SCRATCH / "out.safetensors")):
            plan = emacli.average(path, output, source=source, dry_run=True)
            if plan.outputs[0].bytes < LARGEST_OUTPUT:
                emacli.average(path, output, source=source, force=True).to_json()
    except emacli.EmacliError:
        pass


if __name__ == "__main__":
    if not Path(sys.argv[1]).exists():
        seed(Path(sys.argv[1]))
    atheris.Setup([*sys.argv, "-timeout=20", "-rss_limit_mb=2000"], exercise)
    atheris.Fuzz()
