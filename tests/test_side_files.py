"""The files that a model folder gets beside its weights, from a soup and from a run."""

import json
import os
from pathlib import Path

import pytest
from helpers import level, refusal, save, weights

import emacli


def model(folder, files):
    save(f"{folder}/model.safetensors", weights(len(folder)))
    for name, content in ({"config.json": {}} | files).items():
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return folder


def tokenizer(vocab=("a", "b"), merges=("a b",), **more):
    vocabulary = {token: at for at, token in enumerate(vocab)}
    return {"tokenizer.json": {"model": {"vocab": vocabulary, "merges": merges}, **more}}


def settings(**values):
    return {"tokenizer_config.json": values}


def generation(**values):
    return {"generation_config.json": values}


@pytest.mark.parametrize(
    ("tuned", "base", "words"),
    [
        ({"chat_template.jinja": "A"}, {"chat_template.jinja": "B"}, "chat template"),
        ({"chat_template.jinja": "A"}, settings(chat_template="B"), "chat template"),
        (settings(chat_template="A"), settings(), "chat template"),
        (settings(eos_token="<|im_end|>"), settings(eos_token={"content": "</s>"}), "eos_token"),
        (generation(eos_token_id=[2, 7]), generation(eos_token_id=2), "eos_token_id"),
        (generation(stop_strings=["User:"]), generation(), "stop_strings"),
        (tokenizer("ab"), tokenizer("ba"), "vocabulary"),
        (tokenizer(normalizer={"type": "NFC"}), tokenizer(normalizer=None), "normalizer"),
        ({"tokenizer.model": "A"}, {"tokenizer.model": "B"}, "tokenizer.model"),
    ],
)
def test_a_soup_asks_whose_files_to_take(tuned, base, words):
    inputs = [model("tuned", tuned), model("base", base)]
    assert level(inputs) == 4.5
    for order in (inputs, inputs[::-1]):
        message = refusal(order, "merged")
        assert words in message and "--config-from" in message
    with pytest.raises(emacli.EmacliError) as error:
        emacli.average(inputs, "merged")
    for change, folder, files in zip(error.value.changes, inputs, (tuned, base), strict=True):
        emacli.average(inputs, f"like-{folder}", **change.options)
        assert all(Path(f"like-{folder}", name).read_bytes() == Path(folder, name).read_bytes() for name in files)


@pytest.mark.parametrize(
    ("tuned", "base"),
    [
        ({"chat_template.jinja": "A\r\nB\n"} | settings(), settings(chat_template="A\nB")),
        (settings(eos_token="</s>", name_or_path="a", padding_side="left"), settings(eos_token={"content": "</s>"})),
        (generation(eos_token_id=[2], transformers_version="5"), generation(eos_token_id=2, temperature=0.6)),
        (tokenizer(merges=[["a", "b"]], truncation={"max_length": 8}), tokenizer(truncation=None)),
        (tokenizer(pre_tokenizer={"type": "A", "use_regex": True}), tokenizer(pre_tokenizer={"type": "A"})),
        ({"vocab.json": '{"a": 0, "b": 1}'}, {"vocab.json": '{\n "b":1,\n "a":0\n}'}),
    ],
)
def test_other_differences_are_no_alarm(tuned, base):
    emacli.average([model("tuned", tuned), model("base", base)], "merged")


@pytest.mark.parametrize("order", [1, -1])
def test_an_input_without_a_tokenizer_does_not_cost_the_output_its(order):
    emacli.average([model("tuned", {}), model("base", tokenizer())][::order], "merged")
    assert Path("merged/tokenizer.json").exists()


def test_a_folder_keeps_the_settings_that_every_save_holds():
    kept = {"model_args.json": {"eos_token": "</s>", "hub_token": None, "max_tokens": 5}, "labels.yaml": "- cat"}
    private = dict.fromkeys(["train_config.json", "wandb.yaml", "credentials.json", ".env.json", "notes.txt"], "{}")
    private |= {"args.json": {"hub_token": "abc"}, "setup.yaml": "api_key: abc", "data.toml": "a = 's3://me:pw@host'"}
    private |= {"large.json": " " * 70_000}
    for n in (1, 2, 3):
        model(f"run/checkpoint-{n}00", kept | private | {"progress.json": {"seen": n}, f"only_{n}.json": {}})
        os.symlink("../beside.json", f"run/checkpoint-{n}00/linked.json")
    Path("run/beside.json").write_text("{}")
    for last in (1, 3):
        emacli.average("run", f"merged{last}", last=last)
        assert set(os.listdir(f"merged{last}")) == {*kept, "config.json", "model.safetensors", "emacli.json"}


def test_models_that_are_no_run_share_no_settings():
    emacli.average([model(name, {"model_args.json": {}}) for name in ("tuned", "base")], "merged")
    assert not Path("merged/model_args.json").exists()
