"""Small text files that lie beside weights."""

import json
from typing import Any

from emacli import limits
from emacli.errors import DamagedError, EmacliError
from emacli.storage.places import Place


def read_small(place: Place) -> bytes:
    source = place.open()
    if source.size > limits.HEADER_BYTES:
        raise EmacliError(f"{place}: {source.size:,} bytes is over the limit of {limits.HEADER_BYTES:,}")
    return source.read(0, source.size)


def read_mapping(place: Place) -> dict[str, Any]:
    """A JSON or YAML file. Anything but a mapping counts as empty."""
    return parse_mapping(read_small(place), place.path, as_yaml=place.name.endswith((".yaml", ".yml")))


def parse_mapping(text: bytes | str, name: str, as_yaml: bool = False) -> dict[str, Any]:
    try:
        value = _parse_yaml(text) if as_yaml else json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = " ".join(str(error).split())
        # Only text that stops early can be a save in progress.
        whole = as_yaml or (isinstance(error, json.JSONDecodeError) and _is_before_the_end(error))
        kind = EmacliError if whole else DamagedError
        raise kind(f"{name}: not valid {'YAML' if as_yaml else 'JSON'} ({reason})") from None
    return value if isinstance(value, dict) else {}


def _is_before_the_end(error: json.JSONDecodeError) -> bool:
    return "\n" in error.doc[error.pos :].rstrip() or error.doc[error.pos :].strip() == "}"


def _parse_yaml(text: bytes | str) -> Any:
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)  # builds only strings, lists and dicts, whatever the tags
    except yaml.YAMLError as error:
        raise ValueError(error) from None
