"""The files that a model's loader needs beside its weights. Nothing else is copied, since it may be private."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from emacli.base.errors import EmacliError
from emacli.base.text import listing
from emacli.formats.files import WEIGHT_SUFFIX
from emacli.formats.sidecars import parse, read_mapping, read_small
from emacli.manifest import WeightSet
from emacli.recognise import words
from emacli.recognise.description import Description
from emacli.recognise.words import WORDS
from emacli.storage.places import Place

_CONFIGS = (
    "config.json",
    "adapter_config.json",
    "model_index.json",
    "modules.json",
    "model_config.yaml",
    "params.json",
)
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w*)[\w.]*\s+import\s+\(?\s*(\w+)", re.M)


def config_folder(description: Description, weights: WeightSet | None, module: str | None) -> Place | None:
    """The folder that describes these weights. A submodule fits a config only if it is a whole component."""
    save, place = description.save, description.place
    part = save.components.get(module or (weights.location if weights else "")) or (
        weights and save.part_at(weights.path)
    )
    if module and module not in save.components:
        return None
    if not place.is_folder and not (part and part.is_standard):
        return None
    home = place if not part else part.place if part.place.is_folder else part.place.parent
    below = [sub for sub in home.children.values() if part and part.place.is_folder and sub.is_folder]
    candidates = [home, *below, *([place] if place.is_folder else [])]
    return next((folder for folder in candidates if any(name in folder.children for name in _CONFIGS)), None)


def needed_files(folder: Place, subfolders: set[str], prefix: str = "") -> Iterator[tuple[str, Place, bool]]:
    """Each entry's name in the output, and whether it is needed. `subfolders` hold weights that the output has too."""
    named = _named_by_configs(folder)
    code = _with_imports(folder, {name + ".py" for name in named})
    for name, place in folder.children.items():
        is_wanted = prefix + name in subfolders or name in named or name == "additional_chat_templates"
        if place.is_folder and is_wanted and prefix.count("/") < 2:
            yield from needed_files(place, subfolders, f"{prefix}{name}/")
        elif not name.startswith("."):
            yield (
                prefix + name,
                place,
                place.exists() and not place.is_folder and (name in code or _is_model_file(name)),
            )


def _is_model_file(name: str) -> bool:
    is_private = "config" in name and words.has(name, "private_config")
    is_listed = any(fnmatchcase(name, pattern) for pattern in WORDS["model_file"])
    return is_listed and not is_private and not WEIGHT_SUFFIX.search(name)


def _named_by_configs(folder: Place) -> set[str]:
    """The modules and subfolders that the configs refer to."""
    named: set[str] = set()
    for name, place in folder.children.items():
        if name.endswith(".json") and ("config" in name or name in _CONFIGS) and _is_model_file(name):
            with suppress(EmacliError, OSError):
                named.update(_references(name, parse(read_small(place), place.path)))
    return named


def _references(name: str, config: Any) -> Iterator[str]:
    if name == "modules.json":
        modules = [own for own in config if isinstance(own, dict)] if isinstance(config, list) else []
        yield from (str(own.get(key)).partition(".")[0] for own in modules for key in ("path", "type"))
    elif name == "model_index.json" and isinstance(config, dict):
        yield from (
            own for key, value in config.items() if type(value) is list and value for own in (key, str(value[0]))
        )
    elif isinstance(config, dict):
        classes = json.dumps([config.get("auto_map"), config.get("custom_pipelines")])
        yield from re.findall(r"(\w+)\.\w+\"", classes)


def _with_imports(folder: Place, files: set[str]) -> set[str]:
    found: set[str] = set()
    while pending := (files - found) & folder.children.keys():
        found |= pending
        for name in pending:
            text = read_small(folder.children[name]).decode(errors="replace")
            files |= {f"{module or first}.py" for module, first in _RELATIVE_IMPORT.findall(text)}
    return found


def check_configs_agree(folders: Sequence[Place]) -> None:
    """Of models that are not one run's, none is the newest, so nothing says whose config the output should get."""
    for name in ("config.json", "adapter_config.json"):
        places = [folder.children[name] for folder in folders if name in folder.children]
        configs = [read_mapping(place) for place in places]
        if name == "adapter_config.json":  # each version of PEFT adds switches that are off
            configs = [{k: v for k, v in own.items() if v and k not in WORDS["adapter_setting"]} for own in configs]
        for place, config in zip(places[:-1], configs, strict=False):
            if differing := list(_differences(config, configs[-1])):
                raise EmacliError(
                    f"{place} and {places[-1]} differ in {listing(differing, 3)}. "
                    "Say whose config the output gets with --config-from INPUT"
                )


def _differences(a: dict[str, Any], b: dict[str, Any]) -> Iterator[str]:
    for key in sorted((a.keys() | b.keys()) - WORDS["volatile_setting"].keys()):
        ours, theirs = a.get(key), b.get(key)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from (f"{key}.{inner}" for inner in _differences(ours, theirs))
        elif ours != theirs:
            yield f"{key} ({str(a.get(key, 'absent'))[:30]} and {str(b.get(key, 'absent'))[:30]})"
