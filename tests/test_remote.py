"""Buckets and web servers that the tests start on 127.0.0.1."""

import json
import os
import socket
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import torch
from helpers import assert_same_bits, averaged, level, load, python, refusal, save, series, weights
from servers import Forbidden, Hub, Ranges, configure, local_endpoints, s3_server, serving
from test_corpus import unpack

import emacli
from emacli.base.errors import ChangedError
from emacli.engine.worker import Worker
from emacli.storage import web as web_driver
from emacli.storage.locate import check_unchanged, locate
from emacli.storage.remote import RemotePlace

SETTINGS = """
import json, os, urllib.request, botocore.session, fsspec, huggingface_hub.constants
endpoints = [huggingface_hub.constants.ENDPOINT, os.environ["AWS_ENDPOINT_URL"], "//" + os.environ["GCE_METADATA_HOST"]]
endpoints += [fsspec.config.conf[scheme]["endpoint_url"] for scheme in ("s3", "gs")]
endpoints += [urllib.request.getproxies()[scheme] for scheme in ("http", "https")]
assert os.environ["AWS_EC2_METADATA_DISABLED"] == os.environ["NO_GCE_CHECK"] == "true"
logins = [*botocore.session.Session().get_credentials().get_frozen_credentials()[:3], huggingface_hub.get_token()]
print(json.dumps([endpoints, logins]))
"""


def test_a_child_gets_local_endpoints_and_none_of_the_users_credentials(monkeypatch):
    pytest.importorskip("botocore")
    pytest.importorskip("huggingface_hub")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE", "HF_TOKEN"):
        monkeypatch.setenv(name, "real")
    with local_endpoints():
        done = python(SETTINGS)
    assert done.returncode == 0, done.stderr
    endpoints, logins = json.loads(done.stdout)
    assert {urlsplit(url).hostname for url in endpoints} == {"127.0.0.1"}
    assert logins == ["testing", "testing", None, "hf_testing"]


def test_allowing_downloads_keeps_the_hubs_settings_and_not_the_clouds(monkeypatch):
    for name in ("HF_ENDPOINT", "HF_TOKEN", "https_proxy", "AWS_ACCESS_KEY_ID"):
        monkeypatch.setenv(name, "the user's")
    with local_endpoints(allow_downloads=True):
        assert os.environ["HF_ENDPOINT"] == os.environ["HF_TOKEN"] == os.environ["https_proxy"] == "the user's"
        assert os.environ["AWS_ACCESS_KEY_ID"] == "testing"


@pytest.fixture(scope="module")
def s3():
    with s3_server() as driver:
        yield driver


def upload(s3, folder, prefix):
    for path in Path(folder).rglob("*"):
        if path.is_file():
            s3.pipe(f"bucket/{prefix}/{path.relative_to(folder).as_posix()}", path.read_bytes())
    return f"s3://bucket/{prefix}"


@pytest.mark.parametrize("case", ["hf-sharded-bf16", "dcp-fsdp2", "lightning"])
def test_a_run_in_a_bucket_gives_the_local_result(case, s3):
    unpack(case)
    url = upload(s3, "run", case)
    assert_same_bits(averaged(url, "remote"), averaged("run", "local"))
    assert {path.name for path in Path("remote").iterdir()} == {path.name for path in Path("local").iterdir()}
    assert len(emacli.inspect(url).series.members) >= 3


def test_patterns_and_missing_objects(s3):
    series([1, 3])
    assert level(upload(s3, "run", "globbed") + "/step_*.pt") == 2
    assert "no such file" in refusal("s3://bucket/absent.pt", "x.pt")


def test_extracting_transfers_little_more_than_the_ema(s3, monkeypatch):
    def tensors():
        return {f"m{i}.w": torch.randn(20_000) for i in range(20)}

    state = {
        "model": tensors(),
        "ema": tensors(),
        "optimizer": {"state": {0: tensors(), 1: tensors()}, "param_groups": []},
    }
    save("run/a.pt", state)
    sizes, fetch = [], RemotePlace.fetch
    monkeypatch.setattr(
        RemotePlace, "fetch", lambda place, start, end: sizes.append(end - start) or fetch(place, start, end)
    )
    emacli.extract_ema(upload(s3, "run", "adam") + "/a.pt", "ema.pt")
    assert_same_bits(load("ema.pt"), state["ema"])
    assert sum(sizes) < 1.02 * 20 * 20_000 * 4 and len(sizes) < 12


def test_an_object_that_changes_mid_run(s3, monkeypatch):
    save("run/a.safetensors", weights(1))
    url = upload(s3, "run", "changing") + "/a.safetensors"
    save("run/a.safetensors", weights(2))
    run = Worker.run
    monkeypatch.setattr(Worker, "run", lambda *arguments: (upload(s3, "run", "changing"), run(*arguments)))
    assert "changed" in refusal(url)


def test_a_folder_of_many_objects_is_opened_and_checked_by_two_listings(s3, monkeypatch):
    s3.pipe({f"bucket/many/{number}.distcp": b"data" for number in range(40)})
    folder, calls = locate("s3://bucket/many"), []
    for method in ("ls", "info"):
        real = getattr(folder.driver, method)
        monkeypatch.setattr(folder.driver, method, lambda *a, real=real, **k: calls.append(a) or real(*a, **k))
    sources = [folder.inside(name).open() for name in folder.children]
    check_unchanged(sources)
    assert len(calls) == 2
    for change in (lambda: s3.pipe("bucket/many/7.distcp", b"else"), lambda: s3.rm_file("bucket/many/7.distcp")):
        change()
        with pytest.raises(ChangedError, match=r"many/7\.distcp"):
            check_unchanged(sources)


def test_an_outage_is_not_taken_for_a_missing_file(s3, monkeypatch):
    unpack("hf-trainer")
    url = upload(s3, "run", "outage")
    driver = locate(url).driver
    cat_file = driver.cat_file

    def failing(address, **range):
        if address.endswith("trainer_state.json"):
            raise OSError("the service is unavailable")
        return cat_file(address, **range)

    monkeypatch.setattr(driver, "cat_file", failing)
    assert "trainer_state.json: the request failed" in refusal(url)


class Signed(BaseHTTPRequestHandler):
    def do_GET(self):
        name, _, query = self.path[1:].partition("?")
        if query != "sig=TOP%2FSECRET" or not Path(name).exists():
            return self.send_error(403)
        data = Path(name).read_bytes()
        if "Range" in self.headers and "whole" not in name:
            first, last = map(int, self.headers["Range"][6:].split("-"))
            data = data[first : last + 1 - ("short" in name)]
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def web():
    with serving(Signed) as url:
        yield lambda name: f"{url.replace('//', '//user:SECRETWORD@')}/{name}?sig=TOP%2FSECRET"


def test_credentials_reach_no_output_report_or_message(web, cli):
    urls = list(map(web, series([1, 3])))
    done = cli("average", *urls, "-o", "out.safetensors", "--json", "--report", "r.html")
    assert done.code == 0 and load("out.safetensors")["layer.bias"][0] == 2
    failures = [
        *(cli("inspect", url) for url in (web("absent.pt"), "s3://key:SECRET/WORD@bucket/a.pt", "ftp://a:SECRET@b/c")),
        *(cli("average", *urls, "-o", url) for url in (web("out.pt"), "s3://key:SECRET@b/a.pt", "s3://b/a.pt?SECRET")),
        cli("average", *urls, "-o", "a.pt", "--report", web("r.json")),
        cli("average", *urls, "-o", "folder", "--config-from", web("other")),
        cli("watch", web("run"), "--decay", 0.9, "-o", "a.pt"),
    ]
    assert [outcome.code for outcome in failures] == [1, 1, 1, 2, 2, 2, 2, 1, 2]
    said = [done.out, done.err, cli("inspect", *urls).out, *(outcome.err for outcome in failures)]
    assert not any("SECRET" in text for text in said)
    assert not any(b"SECRET" in Path(name).read_bytes() for name in ("out.safetensors", "r.html"))


@pytest.mark.parametrize("name", ["short.pt", "whole.pt"])
def test_a_server_that_does_not_return_the_range(name, web):
    assert "asked for" in refusal(web(save(name, weights(1))))


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(web_driver, "RETRY", web_driver.RETRY.new(backoff_factor=0, backoff_jitter=0))
    monkeypatch.setattr(web_driver, "LONGEST_WAIT_SECONDS", 0)


def faulty(asked, fault=None, times=0):
    """A server of the working folder, where each range first fails some times: by a status, "cut" or "hang up"."""

    class Handler(Ranges):
        def do_GET(self):
            asked.append(request := (self.path, self.headers["Range"]))
            if asked.count(request) > times:
                return self.answer_range(Path(self.path.rpartition("/")[2]).read_bytes())
            self.close_connection = isinstance(fault, str)
            if fault == "cut":
                first, last = map(int, self.headers["Range"][6:].split("-"))
                self.answer(206, b"", {"Content-Length": last + 1 - first})
            elif isinstance(fault, int):
                self.answer(fault, b"", {"Retry-After": 3600 if asked.count(request) % 2 else 0.5})

    return serving(Handler)


@pytest.mark.parametrize("fault", [429, 500, 502, 503, 504, "cut", "hang up"])
def test_passing_faults_are_retried(fault, quick_retries):
    names = series([1, 3], "step_{}.pt")
    with faulty([], fault, times=2) as url:
        assert level([f"{url}/{name}" for name in names]) == 2


@pytest.mark.parametrize(("status", "requests"), [(401, 1), (403, 1), (404, 1), (410, 1), (429, 7), (503, 7)])
def test_the_real_status_is_reported(status, requests, quick_retries):
    asked = []
    with faulty(asked, status, times=100) as url:
        assert f"HTTP {status}" in refusal(f"{url}/a.pt")
    assert len(asked) == requests


def test_a_range_of_another_version_is_refused():
    versions = [Path(path).read_bytes() for path in series([1, 3], "step_{}.safetensors")]

    class Mirrors(Ranges):
        def do_GET(self):
            first, last = map(int, self.headers["Range"][6:].split("-"))
            self.answer(206, versions[last > 0][first : last + 1], self.described(first, last))

        def described(self, first, last):
            return {"ETag": f'"{last > 0}"', "Content-Range": f"bytes {first}-{last}/{len(versions[0])}"}

    with serving(Mirrors) as url:
        assert "changed" in refusal(f"{url}/a.safetensors")


def test_a_distributed_checkpoint_on_a_web_server_must_be_downloaded():
    Path(".metadata").write_bytes(b"\x80\4N.")
    with faulty([]) as url:
        assert "download it" in refusal(f"{url}/step-1/.metadata")


@pytest.fixture
def dead_url():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


def test_proxy_variables(dead_url, monkeypatch, quick_retries):
    url, asked = f"{dead_url}/{save('a.pt', weights(2))}", []
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with faulty(asked) as proxy:
        monkeypatch.setenv("http_proxy", proxy)
        assert level(url) == 2 and {path for path, _ in asked} == {url}
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert "the connection failed" in refusal(url)


def test_a_server_that_ignores_ranges_is_refused_by_its_headers():
    class Whole(Ranges):
        def do_GET(self):
            self.answer(200, b"", {"Content-Length": 10**12})
            self.rfile.read(1)  # a client that waited for the body would wait for ever

    with serving(Whole) as url:
        assert "does not serve byte ranges" in refusal(f"{url}/a.safetensors")


@pytest.fixture
def hub(monkeypatch):
    """`waits` has the seconds that huggingface_hub would have slept."""
    pytest.importorskip("huggingface_hub")
    hub = Hub()
    hub.token, hub.waits = "hf_testing", []
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=hub.waits.append))
    with hub.running() as hub.url:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", hub.token)
        configure(monkeypatch, "hf", {"endpoint": hub.url})  # HF_ENDPOINT is read only at import
        yield hub


def test_a_push_in_the_middle_of_a_call_changes_nothing_and_the_next_call_sees_it(hub, monkeypatch):
    series([1, 3])
    hub.push("run")
    series([10, 20, 30, 40])
    with monkeypatch.context() as patch:
        exists = RemotePlace.exists
        patch.setattr(RemotePlace, "exists", lambda place: (exists(place), hub.push("run"))[0])
        assert level(["hf://owner/repo/step_100.pt", "hf://owner/repo@main/step_200.pt"]) == 2
    assert sum("/main" in path for path in hub.requests) == 1
    assert level("hf://owner/repo") == 25


def test_hub_revisions_folders_and_patterns(hub):
    series([1, 3], "run/sub dir/step_{}.pt")
    hub.push("run", "refs/pr/1")
    series([5, 7], "run/sub dir/step_{}.pt")
    hub.push("run")
    assert level("hf://owner/repo/sub dir") == level("hf://owner/repo/**/step_*.pt") == 6
    for revision in ("refs/pr/1", "refs%2Fpr%2F1", hub.branches["refs/pr/1"]):
        assert level(f"hf://owner/repo@{revision}/sub dir/*.pt") == 2
    assert level("hf://models/owner/repo@main/sub dir") == 6
    assert "not its buckets" in refusal("hf://buckets/owner/repo")
    for url in ("hf://owner/repo@absent", "hf://owner/other", "hf://owner/repo/absent/a.pt", "hf://owner"):
        assert "no such file" in refusal(url)
    hub.token = "another"
    assert "HTTP 401" in refusal("hf://owner/repo")


@pytest.mark.parametrize("root", ["owner/repo", "owner/repo@main", "models/owner/repo"])
def test_names_on_the_hub_stay_as_they_were_written(root, hub):
    series([1, 3], "run/repo/step_{}.pt")
    hub.push("run")
    names = ["repo/step_100.pt", "repo/step_200.pt"]
    assert list(locate(f"hf://{root}").files()) == names
    assert list(map(str, locate(f"hf://{root}/repo/*.pt").matches())) == [f"hf://{root}/{name}" for name in names]


def test_watch_follows_a_branch(hub):
    for values, expected in (([1], 1), ([1, 3], 2)):
        series(values)
        hub.push("run")
        emacli.watch("hf://owner/repo", "mean.pt", once=True)
        assert load("mean.pt")["layer.bias"][0] == expected


@pytest.mark.parametrize("case", ["hf-sharded-bf16", "dcp-fsdp2"])
def test_a_run_on_the_hub_gives_the_local_result(case, hub):
    unpack(case)
    hub.push("run")
    hub.faults = {action: [(503,), (429,)] for action in ("revision", "tree", "resolve")}
    assert_same_bits(averaged("hf://owner/repo", "remote"), averaged("run", "local"))
    assert {path.name for path in Path("remote").iterdir()} == {path.name for path in Path("local").iterdir()}


def test_the_hub_sends_only_what_is_needed(hub):
    state = {name: {f"m{i}.w": torch.randn(20_000) for i in range(20)} for name in ("model", "ema")}
    save("run/a.pt", state)
    hub.push("run")
    emacli.extract_ema("hf://owner/repo/a.pt", "ema.pt")
    assert_same_bits(load("ema.pt"), state["ema"])
    assert sum(hub.sent) < 1.02 * 20 * 20_000 * 4


@pytest.mark.parametrize("folder", ["hf://owner/repo", "{}/owner/repo/resolve/main"])
def test_a_redirect_that_is_signed_for_one_range_serves_no_other(folder, hub):
    state = {f"m{i}.w": torch.randn(20_000) for i in range(4)}
    save("run/a.pt", state)
    hub.push("run")
    hub.token = None
    assert_same_bits(averaged(folder.format(hub.url) + "/a.pt"), state)
    assert len(hub.sent) > 2 and not hub.refused_links


@pytest.mark.parametrize("action", ["revision", "tree", "resolve"])
def test_a_rate_limit_is_waited_out(action, hub):
    series([1, 3])
    hub.push("run")
    hub.faults[action] = [(429, b"", {"RateLimit": '"api";r=0;t=200'})]
    assert level("hf://owner/repo") == 2
    assert len(hub.waits) == 1 and 200 <= hub.waits[0] < 210


@pytest.mark.parametrize("action", ["revision", "tree", "resolve"])
@pytest.mark.parametrize("url", ["hf://owner/repo", "hf://owner/repo/*.pt"])
def test_a_hub_that_keeps_failing_is_reported(action, url, hub):
    series([1, 3])
    hub.push("run")
    hub.faults[action] = [(503,)] * 1000
    assert "(HTTP 503). Try again later" in refusal(url)


def test_a_read_from_the_hub_that_is_cut_off_is_retried(hub):
    series([1, 3])
    hub.push("run")
    hub.faults["resolve"] = [(206, b"", {"Content-Length": 8, "Connection": "close"})] * 2
    assert level("hf://owner/repo") == 2 and len(hub.waits) == 2


def test_a_mirror_that_ignores_ranges_is_refused(hub):
    data = Path(save("run/a.safetensors", {"w": torch.randn(100_000)})).read_bytes()
    hub.push("run")
    hub.faults["resolve"] = [(200, data)] * 100
    assert "does not serve byte ranges" in refusal("hf://owner/repo/a.safetensors")


def test_a_refused_link_reaches_no_message(hub):
    save("run/a.pt", weights(1))
    hub.push("run")
    with serving(Forbidden) as store:
        hub.faults["resolve"] = [(302, b"", {"Location": f"{store}/a.pt?SECRET"})] * 100
        message = refusal("hf://owner/repo/a.pt")
    assert "HTTP 403" in message and "SECRET" not in message


def test_offline_mode_sends_nothing(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in refusal("hf://owner/repo") and not hub.requests


FORKED = """
import os, signal, sys, emacli
emacli.average(sys.argv[1:], "before.pt")
child = os.fork()
signal.alarm(60)
emacli.average(sys.argv[1:], "parent.pt" if child else "child.pt")
os._exit(os.wait()[1] != 0 if child else 0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="fork")
@pytest.mark.parametrize("folder", ["hf://owner/repo", "{}/owner/repo/resolve/main"])
def test_both_sides_of_a_fork_can_read(folder, hub, monkeypatch):
    names = [Path(path).name for path in series([1, 3])]
    hub.push("run")
    hub.token = None
    monkeypatch.delenv("FSSPEC_HF")  # so that HF_ENDPOINT decides
    done = python(FORKED, *(f"{folder.format(hub.url)}/{name}" for name in names))
    assert done.returncode == 0, done.stderr
    assert load("parent.pt")["layer.bias"][0] == load("child.pt")["layer.bias"][0] == 2
