"""Finds where the models of a soup differ in their configs, tokenizers, chat templates or stop tokens.

Libraries write the same model in many ways, so contents are compared, and only those that change what the model does.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from emacli.base.errors import DamagedError
from emacli.base.text import listing
from emacli.formats.sidecars import parse_mapping, read_mapping, read_small
from emacli.recognise.words import WORDS
from emacli.storage.places import Place
from emacli.tensors.records import entries

Stated = dict[str, Any]  # by the words that a message has for each setting

_TEMPLATE = "the chat template"
_TEXT_FILE = re.compile(
    r"(generation_config|tokenizer(_config)?|special_tokens_map|added_tokens|chat_template|tekken|.*vocab.*)\.json"
    r"|.*\.(jinja|model|spm|tiktoken)|vocab.*\.txt|merges\.txt|bpe\.codes|tokenizer\.model.*"
)
_TOKENIZER_SETTING = re.compile(r"(bos|eos|unk|sep|cls|mask|add_bos|add_eos)_token|do_lower_case|add_prefix_space")
_STOP_SETTING = re.compile(r"(forced_)?(bos|eos|decoder_start)_token_id|stop_strings")


def config_difference(folders: Sequence[Place]) -> str | None:
    for name in ("config.json", "adapter_config.json"):
        places = [folder.children[name] for folder in folders if name in folder.children]
        configs = [read_mapping(place) for place in places]
        if name == "adapter_config.json":  # each version of PEFT adds switches that are off
            configs = [{k: v for k, v in held.items() if v and k not in WORDS["adapter_setting"]} for held in configs]
        for place, config in zip(places[:-1], configs, strict=False):
            if differing := list(_differing_keys(config, configs[-1])):
                return f"{place} and {places[-1]} differ in {listing(differing, 3)}"
    return None


def _differing_keys(a: dict[str, Any], b: dict[str, Any]) -> Iterator[str]:
    for key in sorted((a.keys() | b.keys()) - WORDS["volatile_setting"].keys()):
        ours, theirs = a.get(key), b.get(key)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from (f"{key}.{inner}" for inner in _differing_keys(ours, theirs))
        elif ours != theirs:
            yield f"{key} ({str(a.get(key, 'absent'))[:30]} and {str(b.get(key, 'absent'))[:30]})"


def first_difference(folders: Sequence[Place], stated: Sequence[Stated]) -> str | None:
    """A setting that only one of two folders states is none: each version of a library writes other ones."""
    for at, ours in enumerate(stated):
        for other, theirs in zip(folders[at + 1 :], stated[at + 1 :], strict=True):
            if differing := [name for name in ours if name in theirs and ours[name] != theirs[name]]:
                return f"{folders[at]} and {other} differ in {listing(differing, 3)}"
    return None


def text_settings(folders: Sequence[Place]) -> list[Stated]:
    """What each folder says about turning text into tokens, and about where to stop."""
    parsed: dict[tuple[str, bytes], Stated] = {}  # a tokenizer takes a second to parse, and most are the same file

    def of(folder: Place) -> Stated:
        stated: Stated = {}
        # In reverse, since `chat_template.jinja` overrides the template in `tokenizer_config.json`.
        for name, place in sorted(folder.children.items(), reverse=True):
            if place.is_folder and name.startswith(("tokenizer", "additional_chat_templates")):
                stated |= {f"{setting} in {name}/": value for setting, value in of(place).items()}
            elif _TEXT_FILE.fullmatch(name) and place.exists() and not place.is_folder:
                data = read_small(place)
                key = name, _digest(data)
                if key not in parsed:
                    parsed[key] = dict(_settings_in(name, data))
                stated |= parsed[key]
        if any(name.startswith("tokenizer") for name in folder.children):
            stated.setdefault(_TEMPLATE, None)  # a base model has none, unlike its chat model
        return stated

    return list(map(of, folders))


def _settings_in(name: str, data: bytes) -> Iterator[tuple[str, Any]]:
    if not name.endswith(".json"):
        if name.endswith((".jinja", ".txt")):
            data = re.sub(rb"\A#version.*\n", b"", data.replace(b"\r\n", b"\n")).rstrip(b"\n")
        yield _TEMPLATE if name == "chat_template.jinja" else name, _digest(data)
        return
    try:
        content = parse_mapping(data, name)
    except DamagedError:
        yield name, _digest(data)
        return
    if name == "generation_config.json":
        found = {key: value for key, value in content.items() if _STOP_SETTING.fullmatch(key)}
        for key, value in ({"stop_strings": None} | found).items():
            yield f"{key} in {name}", set(map(str, value if isinstance(value, list) else [value]))
    elif name == "tokenizer.json":
        yield from _of_a_fast_tokenizer(content)
    elif name in ("tokenizer_config.json", "special_tokens_map.json", "chat_template.json"):
        yield from _of_a_tokenizer_config(content)
    else:
        yield name, _digest(content)


def _of_a_tokenizer_config(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    if template := config.get("chat_template"):
        text = template if isinstance(template, str) else json.dumps(template, sort_keys=True)
        yield _TEMPLATE, _digest(text.replace("\r\n", "\n").rstrip("\n").encode(errors="replace"))
    for key, value in config.items():
        if _TOKENIZER_SETTING.fullmatch(key) and value is not None:
            yield f"the tokenizer's {key}", entries(value).get("content", value)
    if added := entries(config.get("added_tokens_decoder")):
        yield "the tokenizer's added tokens", {str(at): entries(token).get("content") for at, token in added.items()}


def _of_a_fast_tokenizer(tokenizer: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Not its padding and truncation, which are those of the last batch that it saw."""
    model, added = entries(tokenizer.get("model")), tokenizer.get("added_tokens")
    yield "the tokenizer's vocabulary", _digest(model.get("vocab"))
    if isinstance(merges := model.get("merges"), list):  # "a b" in older versions, and ["a", "b"] in newer ones
        yield "the tokenizer's merges", _digest([" ".join(map(str, m)) if isinstance(m, list) else m for m in merges])
    if isinstance(added, list) and added:
        yield "the tokenizer's added tokens", {str(entries(t).get("id")): entries(t).get("content") for t in added}
    for stage in ("normalizer", "pre_tokenizer", "post_processor"):
        yield from _leaves(f"the tokenizer's {stage}", tokenizer.get(stage))


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    yield name, "a table" if isinstance(value, dict) else len(value) if isinstance(value, list) else value
    for key, inner in enumerate(value) if isinstance(value, list) else entries(value).items():
        yield from _leaves(f"{name}.{key}", inner)


def _digest(value: Any) -> bytes:
    return hashlib.sha256(value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()).digest()
