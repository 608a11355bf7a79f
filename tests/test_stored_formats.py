"""What a released emacli wrote must keep opening.

The files are `--decay 0.99` of `run/step_100.pt` and `run/step_200.pt`, which held `weights(1)` and `weights(2)`.
"""

import shutil
from pathlib import Path

import pytest
from helpers import assert_close, averaged, load, series

import emacli

RELEASES = sorted((Path(__file__).parent / "data").glob("release-*"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
@pytest.mark.parametrize("name", ["average.safetensors", "average.pt", "folder"])
def test_outputs_and_recipes(release, name):
    recipe = emacli.inspect(release / name).checkpoint.recipe
    assert (recipe["method"], recipe["value"], [input["step"] for input in recipe["inputs"]]) == (
        "decay",
        0.99,
        [100, 200],
    )
    assert_close(averaged(release / name), averaged(series([1, 2]), "now.pt", decay=0.99))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_watch_state(release):
    shutil.copy(release / "live.pt.watch-state", ".")
    series([7], steps=[300])
    emacli.watch("run", "live.pt", once=True, decay=0.99)
    assert_close(load("live.pt"), averaged(series([1, 2, 7], "all/step_{}.pt"), decay=0.99))
