"""Small text files that lie beside weights."""

import json
from typing import Any

from emacli.base import limits
from emacli.base.errors import DamagedError, EmacliError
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
    value = parse(text, name, as_yaml)
    return value if isinstance(value, dict) else {}


def parse(text: bytes | str, name: str, as_yaml: bool = False) -> Any:
    try:
        return _parse_yaml(text) if as_yaml else json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise DamagedError(f"{name}: not valid {'YAML' if as_yaml else 'JSON'} ({reason})") from None


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def _parse_yaml(text: bytes | str) -> Any:
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)  # builds only strings, lists and dicts, whatever the tags
    except yaml.YAMLError as error:
        raise ValueError(error) from None
