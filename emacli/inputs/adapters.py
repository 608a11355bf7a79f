"""What an adapter's config or metadata says about it."""

from contextlib import suppress
from typing import Any

from emacli.base.errors import EmacliError
from emacli.formats.sidecars import parse_mapping
from emacli.recognise.description import Description
from emacli.tensors.records import entries

_CONFIG = "adapter_config.json"
_SETTINGS = ("r", "lora_alpha", "alpha", "target_modules", "layers_to_transform", "layers_pattern", "exclude_modules")
# What identifies the base model in kohya's metadata, the surest first.
_BASE = ("ss_new_sd_model_hash", "ss_sd_model_hash", "ss_sd_model_name", "ss_base_model_version")
# With these, PEFT takes the initial update out of the base weights each time that it loads the adapter.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_NOT_A_PRODUCT = ("target_parameters", "use_qalora", "use_bdlora", "kasa_config", "arrow_config")


def adapter_settings(description: Description) -> dict[str, Any]:
    """Plain JSON, since `watch` keeps it in its state.

    configs: PEFT's settings, by the prefix of the names that they describe. base: what identifies the base model.
    session: kohya's number for the run. obstacle: why the update is not `scale * B @ A`, if the names do not show it.
    """
    metadata, files = description.checkpoint.metadata, _config_files(description)
    configs = {"": files[0]} if files else _embedded_configs(metadata)
    stated = [config.get("base_model_name_or_path") for config in configs.values()]
    base = {"name": next(filter(None, stated), None)} | {key: metadata.get(key) for key in _BASE}
    obstacles = [*filter(None, map(_obstacle, configs.values()))]
    if any(_settings(config) != _settings(files[0]) for config in files):
        obstacles.append("it holds several adapters with different configs")
    return {
        "configs": {prefix: _settings(config) for prefix, config in configs.items()},
        "base": {key: str(value) for key, value in base.items() if value and value != "None"},
        "session": metadata.get("ss_session_id"),
        "obstacle": next(iter(obstacles), None),
    }


def _config_files(description: Description) -> list[dict[str, Any]]:
    save = description.save
    if not description.place.is_folder and not save.is_standard_file:
        return []
    folders = ["", *(part.relative.rpartition("/")[0] for part in save.parts.values())]
    found = (description.facts.file(f"{folder}/{_CONFIG}".lstrip("/")) for folder in dict.fromkeys(folders))
    return [*filter(None, map(entries, found))]


def _embedded_configs(metadata: dict[str, str]) -> dict[str, dict[str, Any]]:
    """diffusers writes a pipeline's as `unet.r`, and a lone model's as `r`."""
    configs: dict[str, dict[str, Any]] = {}
    with suppress(EmacliError):
        for key, value in parse_mapping(metadata.get("lora_adapter_metadata", "{}"), "").items():
            component, dot, name = key.rpartition(".")
            configs.setdefault(component + dot, {})[name] = value
    return configs


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """With the defaults spelled out, so that configs from different versions of PEFT compare equal."""
    patterns = {name: config.get(name) or {} for name in ("rank_pattern", "alpha_pattern")}
    stated = {name: config[name] for name in _SETTINGS if config.get(name) is not None}
    if type(stated.get("target_modules")) is list:  # PEFT saves a set, in any order
        stated["target_modules"] = sorted(stated["target_modules"], key=str)
    return stated | patterns | {"use_rslora": bool(config.get("use_rslora"))}


def _obstacle(config: dict[str, Any]) -> str | None:
    start = str(config.get("init_lora_weights")).lower()
    if start.startswith(_CHANGES_THE_BASE):
        return f"its initialisation, {start}, changes the base weights"
    return next((f"it uses {name}" for name in _NOT_A_PRODUCT if config.get(name)), None)
