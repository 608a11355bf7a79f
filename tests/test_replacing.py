"""Replacing an output loses nothing of the user's, wherever it stops."""

import errno
import json
import os
import shutil
import sys
from itertools import count
from pathlib import Path

import pytest
from helpers import load, refusal, save, weights

import emacli
from emacli.engine.run import Engine
from emacli.storage import staging

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="modes and links")


def checkpoint(step, **config):
    folder = Path(save(f"run/checkpoint-{step}/model.safetensors", weights(step))).parent
    (folder / "config.json").write_text(json.dumps({"model_type": "toy", **config}))
    (folder / "README.md").write_text(f"the card at {step}")


def contents(folder="merged"):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and ".emacli-" not in str(path))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def again(**options):
    return emacli.average("run", "merged", force=True, **options)


@pytest.fixture(params=["folder", "mount point"], autouse=True)
def earlier_output(request, monkeypatch, in_empty_folder):
    if request.param == "mount point":
        Path("merged").mkdir()
        inode = os.stat("merged").st_ino
        monkeypatch.setattr(os.path, "ismount", lambda path: os.path.basename(path) == "merged")
    checkpoint(1)
    emacli.average("run", "merged")
    checkpoint(3)
    yield
    if request.param == "mount point":
        assert os.stat("merged").st_ino == inode


def test_the_users_entries_stay_the_same_files():
    mine = [save(f"merged/awq/model-0000{n}-of-00002.safetensors", weights(7)) for n in (1, 2)]
    mine += [save("merged/model.fp16.safetensors", weights(7)), "merged/awq", "merged/empty", "merged/link"]
    Path("merged/empty").mkdir(0o750)
    Path("merged/link").symlink_to("nowhere")
    before = [(os.lstat(path).st_ino, os.lstat(path).st_mode) for path in mine]
    assert not again().warnings
    assert [(os.lstat(path).st_ino, os.lstat(path).st_mode) for path in mine] == before
    assert load("merged/model.safetensors")["layer.bias"][0] == 2 and not list(Path().rglob(".*"))


def test_edits_stay_for_as_long_as_they_fit():
    Path("merged/README.md").write_text("my own card")
    Path("merged/config.json").write_text('{"rope": 2}')
    for _ in range(2):
        assert any("README.md" in note for note in again().notes)
        assert (contents()["README.md"], contents()["config.json"]) == (b"my own card", b'{"rope": 2}')
    checkpoint(5, layers=2)
    assert "merged/config.json.kept" in again().warnings[0]
    assert contents()["config.json.kept"] == b'{"rope": 2}' and b"layers" in contents()["config.json"]


def test_edited_weights_are_set_aside_even_if_size_and_time_are_as_before():
    for name in ("model.safetensors.kept", "model.safetensors.kept-2"):
        path, status = Path("merged/model.safetensors"), os.stat("merged/model.safetensors")
        edited = path.read_bytes()[:-1] + b"!"
        path.write_bytes(edited)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert name in again().warnings[0] and contents()[name] == edited
        assert load(path)["layer.bias"][0] == 2


def test_nothing_is_left_that_a_loader_would_prefer():
    again(max_shard_size="10")
    assert "model.safetensors" not in contents()
    save("merged/model.safetensors", weights(7))
    again(max_shard_size="10")
    assert load("merged")["layer.bias"][0] == 2 and "model.safetensors.kept" in contents()
    again()
    assert not [name for name in contents() if "-of-" in name or "index" in name]


def test_a_marker_cannot_name_files_elsewhere():
    outside = save("elsewhere/model.safetensors", weights(7))
    Path("merged/link").symlink_to("../elsewhere")
    names = ["../" + outside, os.path.abspath(outside), "link/model.safetensors", "model.safetensors"]
    Path("merged/emacli.json").write_text(json.dumps({"files": names}))
    again()
    assert os.listdir("elsewhere") == ["model.safetensors"]


def test_permissions_carry_over():
    for path in Path("merged").iterdir():
        path.chmod(0o640 if path.suffix == ".md" else 0o600)
    Path("merged").chmod(0o710)
    again(max_shard_size="10")
    modes = {path.suffix: path.stat().st_mode & 0o777 for path in (Path("merged"), *Path("merged").iterdir())}
    assert modes == {"": 0o710, ".md": 0o640, ".json": 0o600, ".safetensors": 0o600}
    emacli.average("run", "one.pt")
    os.chmod("one.pt", 0o600)
    emacli.average("run", "one.pt", force=True)
    assert os.stat("one.pt").st_mode & 0o777 == 0o600


class Killed(BaseException):
    pass


def test_a_kill_at_any_rename_ends_in_the_old_or_the_new_output(monkeypatch):
    again(max_shard_size="10", to_step=1)
    save("merged/eval/scores.pt", weights(7))
    Path("merged/README.md").write_text("my own card")
    shutil.copytree("merged", "saved")
    old, _, new = contents(), again(), contents()
    rename, outcomes = os.rename, []
    for allowed in count():
        for entry in Path("merged").iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        shutil.copytree("saved", "merged", dirs_exist_ok=True)
        budget = iter(range(allowed))

        def dying(*paths, budget=budget):
            if next(budget, None) is None:
                raise Killed
            rename(*paths)

        with monkeypatch.context() as patch:
            patch.setattr(os, "rename", dying)
            patch.setattr(staging.Stage, "__exit__", lambda stage, *_: os.close(stage._lock))
            try:
                again()
                break
            except Killed:
                seen = {name: data for name, data in contents().items() if "safetensors" in name}
                assert seen.items() <= old.items() or seen.items() <= new.items()
        with staging.Stage(Path("merged")):
            outcomes.append([old, new].index(contents()))
    assert set(outcomes) == {0, 1}


def test_what_would_fail_at_the_end_is_refused_before_the_work(monkeypatch):
    monkeypatch.setattr(Engine, "run", lambda *_: pytest.fail("the work began"))
    Path("file").touch()
    assert "file/r.html: cannot write" in refusal("run", "merged", force=True, report="file/r.html")

    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(os, "rename", unsupported)
    assert "cannot rename" in refusal("run", "merged", force=True)
