"""What leaves the machine, a model folder or a page, holds nothing private."""

import json
import os
import sys
from pathlib import Path

import pytest
from helpers import save, series, weights

import emacli


def test_a_folder_takes_only_what_its_loader_needs():
    config = json.dumps({"auto_map": {"AutoModel": "modeling_toy.Toy"}})
    needed = {"config.json": config, "modeling_toy.py": "from .layers import Block", "layers.py": ""}
    needed |= dict.fromkeys(["tokenizer.json", "merges.txt", "LICENSE", "README.md", "chat_template.jinja"], "{}")
    private = dict.fromkeys(["hf_token.txt", "train.jsonl", "train.py", "model.onnx", "data/a.csv", ".env"], "{}")
    for value, folder in enumerate("ab"):
        save(f"{folder}/model.safetensors", weights(value))
        for name, text in (needed | private).items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(text)
    report = emacli.average(["a", "b"], "soup")
    assert set(os.listdir("soup")) == {*needed, "model.safetensors", "emacli.json"}
    assert {"hf_token.txt", "model.onnx", "data"} <= {Path(own.subject).name for own in report.left_out}


@pytest.mark.parametrize("place", ["inside", "../my secret project/deep"])
def test_pages_and_recipes_hold_no_absolute_path(place):
    home = Path(place).resolve()
    series([1, 2, 3], f"{home}/run/step_{{}}.pt")
    save(home / "run/init.pt", weights(0))  # named in a warning
    emacli.average(home / "run", home / "merged", report="average.html")
    emacli.inspect(home / "run", report="inspect.html")
    emacli.average(f"{home}/run/step_*.pt", home / "o.safetensors", decay=0.99, report=home / "glob.html")
    for file in ("average.html", "inspect.html", home / "glob.html", home / "merged/emacli.json"):
        text = Path(file).read_text()
        assert "step_300.pt" in text and "secret" not in text and Path.cwd().parent.name not in text


def test_a_page_holds_nothing_of_the_evaluation():
    series([1, 2, 3])
    Path("score.py").write_text(
        "import sys; sys.exit(sys.argv[2]) if '0.999' in sys.argv[1] else print(len(sys.argv[1]))"
    )
    command = f"{sys.executable} score.py {{}} --token=hunter2"
    result = emacli.tune("run", "o.pt", command, decay="0.99,0.999", minimize=True, report="page.html")
    assert "hunter2" in result.warnings[0]
    assert "hunter2" not in Path("page.html").read_text() and "score.py" not in Path("page.html").read_text()
