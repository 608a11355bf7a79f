"""What the commands print, and the reports that they write."""

import json
import math
import shlex
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from helpers import full, run_offered, save, series, weights

import emacli
from emacli.cli.main import COMMANDS

HOSTILE = "[red]<script>alert(1)</script>\x1b[2J\n"


@pytest.mark.parametrize("command", [command.name for command in COMMANDS])
def test_help_has_examples(command, cli):
    outcome = cli(command, "--help")
    assert outcome.code == 0 and f"emacli {command} " in outcome.out.partition("Examples")[2]


def test_help_groups_the_flags(cli):
    clock = cli("average", "-h").out.partition("Clock:")[2].partition("\n\n")[0]
    assert "--per UNIT" in clock and "--decay" not in clock


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("", "extract-ema"),
        ("averag run", "'average'"),
        ("average run -o o.pt --decai 0.9", "--decay"),
        ("average run", "--output"),
        ("average -o o.pt", "INPUT"),
        ("average run -o a.pt --output b.pt", "--output/-o is given twice"),
        ("average run -o o.pt --keys all", "plain"),
        ("watch run -o o.pt --interval soon", "soon"),
    ],
)
def test_a_mistyped_command_line(arguments, said, cli):
    outcome = cli(*arguments.split())
    assert (outcome.code, outcome.out) == (2, "") and said in outcome.err


def test_flags_may_stand_between_inputs_and_take_negative_values(cli):
    first, second = series([1, 2])
    report = cli("average", first, "--coefficients", "-1,2", second, "-o", "o.pt", "--json").json
    assert report["outputs"][0]["coefficients"] == [-1, 2]


def test_completion(cli, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    monkeypatch.setenv("SHELL", "/bin/bash")
    Path(".bashrc").write_text("umask 077")
    assert cli("--install-completion").code == cli("--install-completion").code == 0
    assert Path(".bashrc").read_text() == "umask 077\n" + cli("--show-completion").out
    monkeypatch.setenv("SHELL", "/bin/csh")
    assert cli("--install-completion").code == 1
    for name, value in {
        "_EMACLI_COMPLETE": "bash_complete",
        "COMP_WORDS": "emacli tune --gr",
        "COMP_CWORD": "2",
    }.items():
        monkeypatch.setenv(name, value)
    assert "--greedy" in cli().out


def test_the_summary(cli):
    outcome = cli("average", *series([1, 2, 3, 4], steps=[1000, 2000, 3000, 4000]), "--decay", "0.999", "-o", "o.pt")
    assert outcome.err == "" and outcome.out.startswith("Wrote o.pt")
    assert all(text in outcome.out for text in ("raw", "steps in the file names", "on cpu", "40.7%", "3,000"))
    assert cli("average", "run", "-o", "quiet.pt", "--quiet").out == ""


def test_json_is_the_api_result_and_the_json_report(cli):
    series([1, 2])
    printed = cli("average", "run", "--decay", "0.99", "-o", "o.pt", "--json", "--report", "r.json").json
    assert printed == json.loads(Path("r.json").read_text()) and printed["schema_version"] == 1
    Path("o.pt").unlink()
    returned = emacli.average("run", "o.pt", decay=0.99, report="r.json").to_dict()
    assert returned | {"seconds": 0} == printed | {"seconds": 0}


@pytest.mark.parametrize(
    "options",
    [
        {"half_life": 50, "rampup": 0.5, "max_decay": 0.98, "steps_per_epoch": 30, "start_step": 40},
        {"from_step": 2, "to_step": 5, "every": 2, "last": 2, "max_shard_size": 10},
        {"best": 2, "metric": "loss", "coefficients": [0.25, 0.75], "steps": [1, 2, 3, 4, 5, 9]},
    ],
)
def test_flags_mean_what_the_apis_numbers_do(options, cli):
    for epoch in range(1, 7):
        save(f"run/epoch_{epoch}.pt", {"model": weights(epoch), "loss": 1 / epoch})
    report = emacli.average("run", "merged", dry_run=True, **options).to_dict()
    typed = cli(*shlex.split(report["command_line"])[1:], "--json").json
    assert (typed["inputs"], typed["outputs"]) == (report["inputs"], report["outputs"])


def test_a_dry_run_writes_nothing(cli):
    series([1, 2])
    plan = cli("average", "run", "-o", "new/o.pt", "--dry-run", "--json").json
    assert plan["dry_run"] and not Path("new").exists()
    emacli.average("run", "new/o.pt")
    assert Path("new/o.pt").stat().st_size == plan["outputs"][0]["bytes"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--decay 0,999", "write 0.999"),
        ("--decay 1.5", "--decay 1.5"),
        ("--decay nan", "--decay nan"),
        ("--decay 0.9,0.99", "{}"),
        ("--decay 0.9 --gamma 1", "together"),
        ("--sigma-rel 0.3", "0.2887"),
        ("--no-debias", "--decay"),
        ("--last 0", "--last 0"),
        ("--steps 1,2,3", "3 values for 2"),
        ("--coefficients 1", "1 values for 2"),
        ("--dtype int8", "bfloat16"),
        ("--device tpu", "cuda:N"),
        ("--decay 0.99 --warmup cosine", "timm"),
        ("--report r.pdf", ".html"),
        ("--distributed", "torchrun"),
        ("-o out.npz", ".safetensors"),
    ],
)
def test_bad_usage(flags, said, cli):
    output = [] if flags.startswith("-o ") else ["-o", "out.pt"]
    outcome = cli("average", *series([1, 2]), *output, *shlex.split(flags))
    assert (outcome.code, outcome.out) == (2, "") and said in outcome.err.splitlines()[0]
    run_offered(outcome)


def test_a_refusal_is_one_unwrapped_line(cli):
    outcome = cli("average", "x" * 200 + ".pt", "-o", "out.pt")
    assert (outcome.code, outcome.err) == (1, f"error: {'x' * 200}.pt: no such file or folder\n")


def test_the_api_rejects_unknown_options():
    with pytest.raises(emacli.UsageError, match="decai"):
        emacli.average("run", "out.pt", decai=0.9)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_devices_without_a_gpu(cli):
    outcome = cli("average", *series([1, 2]), "-o", "out.pt", "--device", "cuda")
    assert outcome.code == 1 and "--device cpu" in outcome.err
    assert emacli.average("run", "out.pt").device == "cpu"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    "command",
    [
        "average run -o o.pt --decay 0.99",
        "average run -o o{}.pt --gamma 1,2",
        "extract-ema run -o e{}.pt",
        "inspect run --tensors",
    ],
)
def test_users_text_stays_text(command, cli):
    for step in (100, 200):
        state = {"model": {HOSTILE: full(step)}, "ema": {HOSTILE: full(1)}}
        save(f"run/[bold]'<b>\x1b[2J{step}.pt", state)
    outcome = cli(*command.split(), "--report", "r.html")
    assert outcome.code == 0 and "\x1b" not in outcome.out + outcome.err
    page = Page("r.html")
    assert "script" not in page.tags and not {"src", "href"} & page.attributes
    assert "[red]<script>alert(1)</script>\\x1b[2J\\n" in page.text and "[bold]'<b>" in page.text


def test_the_reports_command_reproduces_the_output(cli):
    series([1, 2, 3], "my run/it's_{}.pt")
    report = emacli.average("my run", "a b.pt", half_life=150, copy=["*.bias"], last=2, force=True)
    first = Path("a b.pt").read_bytes()
    assert cli(*shlex.split(report.command_line)[1:]).code == 0 and Path("a b.pt").read_bytes() == first


def test_a_report_never_replaces_another_file(cli):
    Path("config.json").write_text("{}")
    assert cli("average", *series([1]), "-o", "o.pt", "--report", "config.json").code == 1
    assert Path("config.json").read_text() == "{}" and not Path("o.pt").exists()


@pytest.mark.parametrize("path", ["walk", "line", "plateau"])
@pytest.mark.parametrize("stray", [None, 0, 4, 7])
def test_an_input_off_the_path_is_flagged(path, stray):
    torch.manual_seed(0)
    noise = torch.randn(8, 2000)
    points = {"walk": noise.cumsum(0), "line": torch.arange(8)[:, None] * noise[0], "plateau": noise}[path]
    if stray is not None:
        points[stray] += 100 * torch.randn(2000)
    report = emacli.average([save(f"step_{n + 1}.pt", {"w": w.clone()}) for n, w in enumerate(points)], "out.pt")
    assert [n for n, input in enumerate(report.inputs) if input.outlier] == ([] if stray is None else [stray])
    assert bool(report.warnings) == (stray is not None)


def test_a_result_lost_to_rounding_is_flagged():
    newest = torch.rand(1000).add(1).bfloat16()
    paths = [save("1.pt", {"w": newest * 1.01}), save("2.pt", {"w": newest})]
    assert "--dtype float32" in emacli.average(paths, "a.pt", coefficients=[0.1, 0.9]).warnings[0]
    assert not emacli.average(paths, "b.pt", coefficients=[0.1, 0.9], dtype="float32").warnings


def test_inspect_stats(cli):
    ema = weights(2) | {"layer.bias": torch.tensor([math.nan, 1.0])}
    optimizer = {"state": {0: {"m": torch.zeros(100)}}, "param_groups": []}
    path = save("a.pt", {"model": weights(1), "ema": ema, "optimizer": optimizer, "val_loss": 0.25, "epoch": 3})
    info = cli("inspect", "--tensors", path, "--stats", "--json").json["checkpoint"]
    found = [(s["norm"], s["non_finite"], s["distance_to_raw"]) for s in info["sets"]]
    assert found == [(pytest.approx(8**0.5, 1e-5), 0, None), (5, 1, pytest.approx(6**0.5, 1e-5))]
    assert (info["other_bytes"], info["metrics"], len(info["tensors"])) == ({"optimizer": 400}, {"val_loss": 0.25}, 4)
    shown = cli("inspect", path, "--tensors", "*.bias").out
    assert "layer.bias" in shown and "layer.weight" not in shown and "emacli extract-ema a.pt" in shown
