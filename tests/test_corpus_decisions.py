"""What `inspect` decides about each corpus case, compared with `data/corpus-decisions.txt`.

After a deliberate change, run `python tests/test_corpus_decisions.py` to write that file again, and review its diff.
"""

import os
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import pytest
from test_corpus import ARCHIVE, CASES, unpack

import emacli

RECORD = ARCHIVE.with_name("corpus-decisions.txt")


def series_lines(label, inputs):
    try:
        found = emacli.inspect(inputs)
    except emacli.EmacliError:
        return [f"{label}: refused"]
    if not found.series:
        return [f"{label}: only {found.checkpoint.path}"]
    lines = [f"{label}: series, clock: {found.series.clock}" + (", with problems" if found.series.problems else "")]
    return lines + [f"  {save.path}: step {save.step}, {' '.join(save.sets)}" for save in found.series.members]


def checkpoint_lines(paths):
    """Each path that is one checkpoint, inspected alone. Its sets are listed unless they repeat those above."""
    lines, previous = [], None
    for path in paths:
        with suppress(emacli.EmacliError):
            found = emacli.inspect(path)
            if found.series:
                continue
            save = found.checkpoint
            sets = [
                f"  {s.name} at {s.location}: {s.tensors} tensors" + (", an average" if s.is_average else "")
                for s in save.sets
            ]
            heading = f"{path}: trainer {save.trainer}, step {save.step}, epoch {save.epoch}"
            lines += [f"{heading}, same sets"] if sets and sets == previous else [heading, *sets]
            previous = sets
    return lines


def decisions(case):
    unpack(case)
    for path in Path("run").rglob("*"):
        os.utime(path, (1e9, 1e9))  # the order of unpacking is no evidence
    inputs = CASES[case].get("inputs")
    named = inputs or [CASES[case]["file"]]
    lines = series_lines("the folder", "run") + (series_lines("the case's inputs", inputs) if inputs else [])
    return lines + checkpoint_lines(sorted({*named, *(path.as_posix() for path in Path("run").iterdir())}))


def recorded():
    blocks = [block.splitlines() for block in RECORD.read_text(encoding="utf-8").split("\n\n")]
    return {heading.removeprefix("# "): lines for heading, *lines in blocks}


@pytest.mark.parametrize("case", CASES)
def test_decisions_are_as_recorded(case):
    assert decisions(case) == recorded()[case]


if __name__ == "__main__":
    blocks = []
    for case in sorted(CASES):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            blocks.append("\n".join([f"# {case}", *decisions(case)]))
    RECORD.write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
