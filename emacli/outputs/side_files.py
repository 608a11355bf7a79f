"""The files that a model's loader needs beside its weights, and a run's settings. The rest may be private."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from emacli.base.errors import EmacliError
from emacli.formats.files import WEIGHT_SUFFIX
from emacli.formats.huggingface import INDEX_NAME
from emacli.formats.marker import MARKER
from emacli.formats.sidecars import parse, read_small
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
SETTINGS_SUFFIXES, SETTINGS_BYTES = (".json", ".yaml", ".yml", ".toml"), 65_536
_SECRET = re.compile(
    rb"""(secret|passw|credential|(api|access|private|wandb)[-_]?key|((access|auth|api|hub|hf)[-_]?|\b)token\b)\w*
         ["']?[ ]*[:=]\s*(?!\s|null|none|false|true|~|""|'')  # such a setting, if it has a value
       | ://[^\s/@]+@ | [?&](sig|signature|x-amz-signature)= | \b(hf_|ghp_|sk-)\w{20}""",
    re.I | re.X,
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
        modules = [module for module in config if isinstance(module, dict)] if isinstance(config, list) else []
        yield from (str(module.get(key)).partition(".")[0] for module in modules for key in ("path", "type"))
    elif name == "model_index.json" and isinstance(config, dict):
        yield from (
            part for key, value in config.items() if type(value) is list and value for part in (key, str(value[0]))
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


def shared_settings(folders: Sequence[Place]) -> dict[str, Place]:
    """The small settings files that each of these saves holds alike. One that changes is the job's state."""
    *older, newest = folders
    shared = {}
    for name, place in newest.children.items():
        copies = [folder.children[name] for folder in older if name in folder.children]
        if _may_be_settings(name) and len(copies) == len(older):
            text = _small_text(place)
            if text and not _SECRET.search(text) and all(_small_text(copy) == text for copy in copies):
                shared[name] = place
    return shared


def _may_be_settings(name: str) -> bool:
    describes_the_save = name == MARKER or name in WORDS["dcp_file"] or INDEX_NAME.fullmatch(name)
    is_private = name.startswith(".") or words.has(name, "private_config", "secret", "optimizer")
    return name.endswith(SETTINGS_SUFFIXES) and not (describes_the_save or is_private or _is_model_file(name))


def _small_text(place: Place) -> bytes | None:
    if not place.remote and os.path.islink(place.path):
        return None  # it may lead out of the save
    with suppress(EmacliError, OSError):
        if not place.is_folder and (source := place.open()).size <= SETTINGS_BYTES:
            return source.read(0, source.size)
    return None
