"""Outputs in buckets, and watching one."""

import errno
import json
import os
import threading
import uuid
from pathlib import Path

import fsspec
import pytest
import torch
from helpers import assert_same_bits, averaged, load, python, refusal, save, series, weights
from servers import Ranges, configure, gcs_server, s3_server, serving
from test_corpus import unpack

import emacli
from emacli.engine.ranks import Team
from emacli.engine.sinks import bands, upload
from emacli.engine.worker import Worker
from emacli.formats.containers import read_container
from emacli.formats.sidecars import read_mapping
from emacli.storage import multipart, spool
from emacli.storage.locate import locate
from emacli.storage.remote import RemotePlace


class Bucket:
    """A fresh folder in a bucket."""

    def __init__(self, scheme, driver):
        self.driver, self.root = driver, f"bucket/{uuid.uuid4().hex}"
        self.url, self.parts = f"{scheme}://{self.root}", multipart._S3 if scheme == "s3" else multipart._Composed

    def __truediv__(self, name):
        return f"{self.url}/{name}"

    def put(self, folder):
        for name, data in contents(folder).items():
            self.driver.pipe_file(f"{self.root}/{folder}/{name}", data)
        return self / folder

    def objects(self, folder=""):
        root = f"{self.root}/{folder}".rstrip("/")
        return {name[len(root) + 1 :]: self.driver.cat_file(name) for name in self.driver.find(root)}

    def load(self, name):
        Path("fetched" + Path(name).suffix).write_bytes(self.driver.cat_file(f"{self.root}/{name}"))
        return {key: tensor.clone() for key, tensor in load("fetched" + Path(name).suffix).items()}

    def unfinished_uploads(self):
        uploads = self.driver.list_multipart_uploads("bucket") if self.url.startswith("s3") else []
        return [own for own in uploads if f"bucket/{own['Key']}".startswith(self.root)]


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def s3_driver():
    with s3_server() as driver:
        yield driver


@pytest.fixture(scope="module")
def gs_driver():
    with gcs_server() as driver:
        yield driver


@pytest.fixture
def s3(s3_driver):
    return Bucket("s3", s3_driver)


@pytest.fixture(params=["s3", "gs"])
def bucket(request):
    return Bucket(request.param, request.getfixturevalue(f"{request.param}_driver"))


@pytest.fixture
def small_parts(monkeypatch, small_chunks):
    small_chunks(slab=2048)
    monkeypatch.setattr(multipart, "SMALLEST_PART", 8192)
    monkeypatch.setattr(multipart, "MOST_COMPOSED", 3)
    monkeypatch.setattr(upload, "WINDOW", 8192)
    monkeypatch.setattr(upload, "LEAST_WINDOW", 8192)
    monkeypatch.setattr(bands, "BLOCK", 1000)


def awkward(layers=3):
    """Types that alternate, so that each job's tensors lie all over the file, and every kind of layout."""
    state = {"empty": torch.zeros(0), "conv": torch.randn(8, 6, 5, 5).to(memory_format=torch.channels_last)}
    for n in range(layers):
        state |= {
            f"{n}.weight": torch.randn(60, 50).bfloat16(),
            f"{n}.count": torch.tensor(n),
            f"{n}.norm": torch.randn(300),
            f"{n}.transposed": torch.randn(40, 30).T,
            f"{n}.permuted": torch.randn(9, 10, 11).permute(1, 2, 0),
        }
    return state | {"tied": state["0.weight"]}


def sharded_run(value):
    series([value, value + 2], "run/checkpoint-{}/model.safetensors")
    for folder in Path("run").iterdir():
        (folder / "config.json").write_text('{"model_type": "bert"}')
        (folder / "README.md").write_text("a card")
    return "run"


@pytest.mark.parametrize(
    ("output", "options"),
    [
        ("a.safetensors", {}),
        ("a.pt", {}),
        ("a.pt", {"bundle": True}),
        ("folder", {"max_shard_size": "20KB"}),
        ("ema-{}.pt", {"decay": [0.99, 0.999]}),
    ],
)
def test_the_bytes_are_those_of_a_local_output(output, options, bucket, small_parts):
    for step in (100, 200):
        save(f"run/step_{step}.pt", {"model": awkward(), "optimizer": {"state": {0: {"exp_avg": torch.randn(5000)}}}})
    local = emacli.average("run", f"local/{output}", **options)
    remote = emacli.average("run", bucket / output, **options)
    assert bucket.objects() == contents("local") and not bucket.unfinished_uploads()
    assert [own.path for own in remote.outputs] == [own.path.replace("local", bucket.url) for own in local.outputs]


@pytest.mark.parametrize(("case", "options"), [("diffusers-pipeline", {}), ("hf-trainer", {"bundle": True})])
def test_real_folders_from_bucket_to_bucket(case, options, bucket):
    unpack(case)
    for folder in filter(Path.is_dir, Path("run").iterdir()):
        (folder / "empty.txt").touch()
    emacli.average("run", "local", **options)
    emacli.average(bucket.put("run"), bucket / "out", **options)
    assert bucket.objects("out") == contents("local")


@pytest.mark.parametrize("output", ["a.pt", "a.safetensors"])
def test_scratch_space_does_not_grow_with_the_output(output, s3, small_parts, monkeypatch):
    save("a.pt", awkward(layers=60))
    used, close = [], spool.Spool.close
    monkeypatch.setattr(spool.Spool, "close", lambda own: (used.append(own._end), close(own)))
    monkeypatch.setattr(spool, "PARTS_IN_FLIGHT", 2)
    report = emacli.average(["a.pt"], s3 / output, dtype="float32" if output == "a.safetensors" else None)
    assert report.outputs[0].bytes > 110 * 8192 and used[0] <= 20 * 8192


def test_extracting_tuning_and_reports(s3, cli):
    state = {"model": weights(1), "ema": weights(2)}
    done = cli("extract-ema", save("both.pt", state), "-o", s3 / "ema.pt", "--report", s3 / "r.json")
    assert done.code == 0 and s3 / "ema.pt" in done.out.replace("\n", "")
    assert_same_bits(s3.load("ema.pt"), state["ema"])
    assert json.loads(s3.objects()["r.json"])["outputs"][0]["path"] == s3 / "ema.pt"
    s3.driver.pipe_file(f"{s3.root}/mine.json", b"{}")
    assert "not an emacli report" in refusal("both.pt", report=s3 / "mine.json")

    def distance(path):
        return abs(load(path)["layer.bias"][0].item() - 4)

    series([1, 3, 5])
    emacli.tune("run", s3 / "best.pt", distance, last=[2, 3], minimize=True)
    assert s3.load("best.pt")["layer.bias"][0] == 4 and Path("best.pt.scores").is_dir()
    assert s3.objects().keys() == {"ema.pt", "r.json", "mine.json", "best.pt"}


def test_replacing_needs_force_and_spares_inputs_and_foreign_folders(bucket):
    series([1, 3])
    run = bucket.put("run")
    for output in ("a.pt", "folder"):
        emacli.average("run", bucket / output)
    before = bucket.objects()
    for output in ("a.pt", "folder"):
        assert "Add --force" in refusal("run", bucket / output)
    assert "is the input" in refusal(run, f"{run}/step_100.pt".replace("gs:", "gcs:"), force=True)
    assert "holds the input" in refusal(bucket / "folder", bucket / "folder", force=True)
    assert "did not write" in refusal("run", run, force=True)
    assert "not a folder" in refusal("run", bucket / "a.pt/", force=True)
    assert "would stop here" in emacli.average("run", bucket / "a.pt", dry_run=True).warnings[0]
    emacli.average("run", bucket / "dry.pt", dry_run=True)
    assert bucket.objects() == before
    emacli.average("run", bucket / "a.pt", last=1, force=True)
    assert bucket.load("a.pt")["layer.bias"][0] == 3


def test_an_input_is_known_by_its_web_link_too():
    place = RemotePlace("s3://bucket/run", "bucket/run", None)
    assert place.relative_name("https://bucket.s3.example/run/a%20b.pt") == "a b.pt"
    assert place.relative_name("https://s3.example/bucket/run") == ""
    assert place.relative_name("s3://bucket/run2/a.pt") is place.relative_name("gs://bucket/run/a.pt") is None


def test_a_replaced_folder_loses_its_old_shards_and_keeps_the_users_files(bucket):
    emacli.average(sharded_run(1), bucket / "out", max_shard_size=20)
    own = {"notes.txt": b"added", "README.md": b"edited", "model.safetensors": b"in the way"}
    for name, data in own.items():
        bucket.driver.pipe_file(f"{bucket.root}/out/{name}", data)
    report = emacli.average(sharded_run(5), bucket / "out", force=True)
    emacli.average("run", "local")
    own["model.safetensors.kept"] = own.pop("model.safetensors")
    assert bucket.objects("out") == contents("local") | own
    assert "model.safetensors.kept" in report.warnings[0]


def test_indexes_are_the_first_out_and_the_last_in(s3, monkeypatch):
    emacli.average(sharded_run(1), s3 / "out", max_shard_size=20)
    events, delete, complete = [], RemotePlace.delete, multipart._S3.complete
    monkeypatch.setattr(RemotePlace, "delete", lambda place: (delete(place), events.append(f"-{place.name}")))
    monkeypatch.setattr(multipart._S3, "complete", lambda own: (complete(own), events.append(f"+{own._target.name}")))
    emacli.average("run", s3 / "out", max_shard_size=20, force=True)
    events = [event for event in events if "probe" not in event and "claim" not in event]
    assert [event[0] for event in events] == ["-"] * 6 + ["+"] * 6
    indexes = ["emacli.json", "model.safetensors.index.json"]
    assert [event[1:] for event in events[:2]] == indexes == [event[1:] for event in events[:-3:-1]]


def failing(monkeypatch, owner, method, name, error):
    real = getattr(owner, method)

    def call(own, *arguments):
        if own._target.name.endswith(name):
            with own._target.asking():
                raise error
        return real(own, *arguments)

    monkeypatch.setattr(owner, method, call)


@pytest.mark.parametrize("output", ["a.safetensors", "folder"])
def test_a_failed_upload_leaves_the_earlier_output_and_no_parts(output, bucket, monkeypatch):
    emacli.average(sharded_run(1), bucket / output)
    before = bucket.objects()
    failing(monkeypatch, bucket.parts, "send", ".safetensors", ConnectionError())
    assert "the connection failed" in refusal(sharded_run(5), bucket / output, force=True)
    assert bucket.objects() == before and not bucket.unfinished_uploads()


def test_a_refusal_or_interrupt_in_the_middle_leaves_nothing(bucket, small_parts):
    for step, value in ((1, 1.0), (2, torch.nan)):
        save(f"run/step_{step}.pt", {"a": torch.ones(20_000), "z": torch.tensor([value])})
    assert "NaN" in refusal("run", bucket / "a.pt")

    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        emacli.average("run/step_1.pt", bucket / "a.pt", progress=interrupt)
    assert not bucket.objects() and not bucket.unfinished_uploads()


def test_a_failure_among_the_last_requests_takes_back_what_had_appeared(bucket, monkeypatch):
    failing(monkeypatch, bucket.parts, "complete", "emacli.json", ConnectionError())
    assert "the connection failed" in refusal(sharded_run(1), bucket / "out")
    assert not bucket.objects() and not bucket.unfinished_uploads()


KILLED = """
import os, sys, emacli
from emacli.storage.multipart import _S3
complete = _S3.complete
_S3.complete = lambda own: os._exit(9) if own._target.name.endswith("index.json") else complete(own)
emacli.average("run", sys.argv[1], max_shard_size=20, force=True)
"""


def test_the_next_run_clears_what_a_killed_one_left(s3):
    emacli.average(sharded_run(1), s3 / "out")
    assert python(KILLED, s3 / "out").returncode == 9
    left = s3.objects("out")
    assert not {"emacli.json", "model.safetensors", "model.safetensors.index.json"} & left.keys()
    assert s3.unfinished_uploads() and "model-00001-of-00002.safetensors" in left
    emacli.average("run", s3 / "out")
    emacli.average("run", "local")
    assert s3.objects("out") == contents("local") and not s3.unfinished_uploads()


def test_a_child_process_writes_to_the_same_server(bucket):
    series([1, 3])
    done = python("import sys, emacli; emacli.average('run', sys.argv[1])", bucket / "a.pt")
    assert done.returncode == 0, done.stderr
    assert bucket.load("a.pt")["layer.bias"][0] == 2


def test_of_two_runs_the_later_one_writes(bucket, monkeypatch):
    finish = spool.Spool.finish

    def overtaken(own):
        finish(own)
        monkeypatch.setattr(spool.Spool, "finish", finish)
        emacli.average("run", bucket / "out", last=1)

    emacli.average(sharded_run(1), "local", last=1)
    monkeypatch.setattr(spool.Spool, "finish", overtaken)
    assert "another emacli process" in refusal("run", bucket / "out", force=True)
    assert bucket.objects("out") == contents("local") and not bucket.unfinished_uploads()


@pytest.fixture
def no_work(monkeypatch):
    series([1, 3])
    monkeypatch.setattr(Worker, "run", lambda *_: pytest.fail("the work began"))


def test_bad_destinations_are_refused_before_the_work(s3, no_work, monkeypatch):
    assert "no such bucket" in refusal("run", "s3://absent/a.pt")
    for url in ("s3://bucket", "s3://bucket//a.pt", "s3://bucket/../a.pt"):
        assert "a plain path" in refusal("run", url)
    assert "local paths, s3:// and gs://" in refusal("run", "hf://owner/repo/a.pt")
    monkeypatch.setattr(Team, "size", 2)
    assert "--distributed cannot write to a bucket" in refusal("run", s3 / "a.pt")


def test_a_read_only_bucket_is_refused_before_the_work(s3, no_work, monkeypatch):
    class ReadOnly(Ranges):
        def do_HEAD(self):
            self.answer(404)

        def do_GET(self):
            self.answer(200, b"<ListBucketResult><KeyCount>0</KeyCount></ListBucketResult>")

        def do_POST(self):
            self.answer(403, b"<Error><Code>AccessDenied</Code></Error>")

    with serving(ReadOnly) as url:
        configure(monkeypatch, "s3", fsspec.config.conf["s3"] | {"endpoint_url": url})
        for message in (
            refusal("run", "s3://bucket/a.pt"),
            refusal("run", report="s3://bucket/r.html"),
            refusal("run", "s3://bucket/a.pt", emacli.tune, evaluate=len, minimize=True),
            refusal("run", "s3://bucket/a.pt", emacli.watch, decay=0.99),
        ):
            assert "cannot write and delete there" in message and "HTTP 403 AccessDenied" in message


@pytest.mark.parametrize("output", ["a.pt", "folder"])
def test_a_mount_that_writes_only_in_order_is_refused_before_the_work(output, no_work, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(os, "pwrite", refuse)
    assert "mounted bucket" in refusal("run", output)
    assert "mounted bucket" in refusal("run", output, emacli.tune, evaluate=len, minimize=True)


@pytest.mark.parametrize(("run_is_remote", "output"), [(True, "local.pt"), (True, "ema.pt"), (False, "ema")])
def test_watch_folds_saves_that_are_then_deleted(run_is_remote, output, bucket):
    target = output if output == "local.pt" else bucket / output
    for step, value in ((100, 1), (200, 4), (300, 2)):
        name = series([value], "all/step_{}.pt", [step])[0].replace("all", "run")
        series([value], steps=[step])
        report = emacli.watch(bucket.put("run") if run_is_remote else "run", target, decay=0.99, once=True)
        Path(name).unlink()
        if run_is_remote:
            bucket.driver.rm_file(f"{bucket.root}/{name}")
    found = load(output) if target == output else bucket.load("ema/model.safetensors" if output == "ema" else output)
    torch.testing.assert_close(found, averaged("all", decay=0.99))
    assert [own["name"] for own in recipe_of(target)["inputs"]] == [f"step_{n}00.pt" for n in (1, 2, 3)]
    assert report.inputs[0].path == (bucket / "run" if run_is_remote else "run") + "/step_100.pt"


def recipe_of(output):
    place = locate(output)
    return read_mapping(place.child("emacli.json"))["recipe"] if place.is_folder else read_container(place).recipe


def test_a_running_watch_sees_new_saves_and_skips_none_for_an_outage(s3, monkeypatch):
    stop, problems, fetch, faults = threading.Event(), [], RemotePlace.fetch, [ConnectionError()]

    def flaky(place, start, end):
        if place.name == "step_200.pt" and faults:
            with place.asking():
                raise faults.pop()
        return fetch(place, start, end)

    def on_problem(problem):
        if not problems:
            series([1])
            s3.put("run")
        problems.append(problem)

    def on_update(report):
        if len(report.inputs) > 1:
            return stop.set()
        assert "already follows" in refusal(s3 / "run", s3 / "ema.pt", emacli.watch, decay=0.99, once=True)
        series([4, 2], steps=[200, 300])
        s3.put("run")

    monkeypatch.setattr(RemotePlace, "fetch", flaky)
    (deadline := threading.Timer(60, stop.set)).start()
    callbacks = {"on_update": on_update, "on_problem": on_problem}
    try:
        emacli.watch(s3 / "run", s3 / "ema.pt", decay=0.99, interval=0.01, stop=stop, **callbacks)
    finally:
        deadline.cancel()
    assert "does not exist yet" in problems[0] and "the connection failed" in problems[1] and len(problems) == 2
    torch.testing.assert_close(s3.load("ema.pt"), averaged("run", decay=0.99))
