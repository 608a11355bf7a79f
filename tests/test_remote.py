"""Buckets and web servers that the tests start on 127.0.0.1."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from helpers import assert_same_bits, averaged, level, load, refusal, save, series, weights
from test_corpus import unpack

import emacli
from emacli.engine.worker import Worker
from emacli.storage.remote import RemotePlace


@pytest.fixture(scope="module")
def s3():
    servers = pytest.importorskip("moto.server")
    import fsspec

    server = servers.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {"key": "testing", "secret": "testing", "client_kwargs": {"region_name": "eu-west-1"}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setitem(
            fsspec.config.conf, "s3", settings | {"endpoint_url": "http://{}:{}".format(*server.get_host_and_port())}
        )
        system = fsspec.filesystem("s3")
        system.mkdir("bucket")
        yield system
    server.stop()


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
    pytest.importorskip("aiohttp")
    with ThreadingHTTPServer(("127.0.0.1", 0), Signed) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield lambda name: f"http://user:SECRETWORD@127.0.0.1:{server.server_port}/{name}?sig=TOP%2FSECRET"
        server.shutdown()


def test_credentials_reach_no_output_report_or_message(web, cli):
    urls = list(map(web, series([1, 3])))
    done = cli("average", *urls, "-o", "out.safetensors", "--json", "--report", "r.html")
    assert done.code == 0 and load("out.safetensors")["layer.bias"][0] == 2
    failures = [
        cli("inspect", url) for url in (web("absent.pt"), "s3://key:SECRET/WORD@bucket/a.pt", "ftp://a:SECRET@b/c")
    ]
    assert [outcome.code for outcome in failures] == [1, 1, 1]
    said = [done.out, done.err, cli("inspect", *urls).out, *(outcome.err for outcome in failures)]
    assert not any("SECRET" in text for text in said)
    assert not any(b"SECRET" in Path(name).read_bytes() for name in ("out.safetensors", "r.html"))


@pytest.mark.parametrize("name", ["short.pt", "whole.pt"])
def test_a_server_that_does_not_return_the_range(name, web):
    assert "asked for" in refusal(web(save(name, weights(1))))
