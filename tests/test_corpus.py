"""Checkpoints as real trainers save them."""

import json
import tarfile
from fnmatch import fnmatch
from pathlib import Path

import pytest
from helpers import assert_close, assert_same_bits, extracted, load

import emacli

ARCHIVE = Path(__file__).parent / "data" / "corpus.tar.xz"
with tarfile.open(ARCHIVE) as archive:
    FILES = {member.name: archive.extractfile(member).read() for member in archive}
CASES = {name.partition("/")[0]: json.loads(data) for name, data in FILES.items() if name.endswith("/case.json")}
CHECKS = [
    pytest.param(name, check, id=f"{name}-{i}")
    for name, case in CASES.items()
    for i, check in enumerate(case["checks"])
]
WITH_EMA = [
    name
    for name, case in CASES.items()
    if any(
        c["args"] == ["extract-ema", case.get("file")] and "expect" in c and "or_refusal" not in c
        for c in case["checks"]
    )
]


def unpack(case):
    for name, data in FILES.items():
        if name.startswith(case + "/"):
            path = Path(name.partition("/")[2])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)


@pytest.mark.parametrize(("case", "check"), CHECKS)
def test_check(case, check, cli):
    unpack(case)
    out = Path("out" if check.get("folder") else "out.safetensors")
    outcome = cli(*check["args"], "-o", out)
    if "refusal" in check or (outcome.code and check.get("or_refusal")):
        assert outcome.code == 1 and check.get("refusal", "") in outcome.err and not out.exists()
        return
    assert outcome.code == 0, outcome.err
    found = (
        {f"{part.name}/{k}": t for part in out.iterdir() if part.is_dir() for k, t in load(part).items()}
        if out.is_dir()
        else load(out)
    )
    expected = load(check["expect"])
    assert found.keys() == expected.keys()
    compared = [name for name in expected if not any(fnmatch(name, pattern) for pattern in check.get("skip", []))]
    (assert_same_bits if check.get("exact") else assert_close)(
        *({k: side[k] for k in compared} for side in (found, expected))
    )


@pytest.mark.parametrize("case", CASES)
def test_inspect_describes_every_case(case, cli):
    unpack(case)
    path = CASES[case].get("file") or CASES[case]["inputs"][-1]
    described = cli("inspect", path, "--json", "--stats", "--tensors", "--report", "r.html").json["checkpoint"]
    assert described["sets"] and described["tensors"]
    if described["step"] is not None:
        by_optimizer = {"accelerate": 104, "timm": 12}.get(case)
        assert described["step"] == (by_optimizer or CASES[case].get("step") or CASES[case]["steps"][-1])
    assert any(weights["swapped"] for weights in described["sets"]) == bool(
        CASES[case].get("swapped") or case in ("mmengine", "mmengine-before-begin", "lightning-namespace")
    )
    assert cli("inspect", path, "--stats", "--tensors").code == cli("inspect", "run").code == 0


@pytest.mark.parametrize("case", WITH_EMA)
def test_bundle_puts_the_average_in_the_ema_slot(case):
    unpack(case)
    path = Path(CASES[case]["file"])
    before = extracted(path)
    copy = Path("bundled", path.name)
    emacli.average(path, copy, source="ema", coefficients=[0.5], bundle=True)
    after, described = extracted(copy), emacli.inspect(copy).checkpoint
    changed = [name for name in before if not after[name].equal(before[name])]
    assert changed and described.recipe["options"]["bundle"]
    assert_close({name: after[name] for name in changed}, {name: before[name].double() / 2 for name in changed})
    if any(weights.name == "raw" for weights in described.sets):
        emacli.average(copy, "raw.safetensors")
        assert_same_bits(load("raw.safetensors"), load("expected-raw.safetensors"))


@pytest.mark.parametrize("case", ["basicsr", "scepter"])
def test_statistics_that_the_ema_never_updated_are_the_raw_weights(case):
    unpack(case)
    ema, raw = extracted(CASES[case]["file"]), extracted(CASES[case]["file"], source="raw")
    names = [name for name in ema if ".bn.running_" in name or "num_batches" in name]
    assert len(names) == 3 and all(ema[name].equal(raw[name]) for name in names)
