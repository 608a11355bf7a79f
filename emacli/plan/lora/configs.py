"""Rewrites what tells a loader the ranks and scales: PEFT's config, and diffusers' and kohya's metadata."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from emacli.base.errors import EmacliError
from emacli.formats.sidecars import json_bytes, parse_mapping, read_mapping
from emacli.manifest import Model
from emacli.plan.lora.adapter import Adapter, Config, path_in_model
from emacli.plan.lora.factors import Factors
from emacli.plan.lora.form import commonest
from emacli.storage.places import Place
from emacli.storage.sources import Memory, Source

CONFIG, EMBEDDED = "adapter_config.json", "lora_adapter_metadata"
_FILTERS = ("layers_to_transform", "layers_pattern", "exclude_modules")
_BY_BLOCK = ("block_dims", "block_alphas", "conv_block_dims", "conv_block_alphas", "rs_lora")  # in kohya's arguments


class _Rewritten(Place):
    def __init__(self, path: str, data: bytes) -> None:
        super().__init__(path)
        self._data = data

    def open(self) -> Source:
        return Memory(self.path, self._data)


def with_config(model: Model, config: Config) -> Model:
    """The output's adapter_config.json, if it has one, with these settings."""
    if (place := model.side_files.get(CONFIG)) is None:
        return model
    text = json_bytes(_updated(read_mapping(place), config))
    return replace(model, side_files=model.side_files | {CONFIG: _Rewritten(place.path, text)})


def describing(model: Model, modules: Sequence[Factors], adapters: Sequence[Adapter], alpha: int | None) -> Model:
    """The model, stating these modules' ranks. Without an `alpha` for all, each one's is its rank."""
    metadata = dict(model.checkpoint.metadata)
    if EMBEDDED in metadata:
        metadata[EMBEDDED] = _embedded(
            parse_mapping(metadata[EMBEDDED], str(model.checkpoint.place)), modules, adapters
        )
    if "ss_network_dim" in metadata:
        metadata |= _kohya(metadata, modules, alpha)
    model = with_config(model, _settings("", modules, adapters))
    return replace(model, checkpoint=replace(model.checkpoint, metadata=metadata))


def _updated(config: Config, settings: Config) -> Config:
    """An older PEFT refuses a key that it does not know, so none is added to say nothing."""
    return config | {name: value for name, value in settings.items() if value or name in config}


def _settings(prefix: str, modules: Sequence[Factors], adapters: Sequence[Adapter]) -> Config:
    ranks = {path_in_model(own.module, prefix): own.rank for own in modules if own.module.path.startswith(prefix)}
    usual = commonest(ranks.values())
    # A pattern matches the end of a path, so one that ends another path is anchored.
    endings = {path[at + 1 :] for path in ranks for at, letter in enumerate(path) if letter == "."}
    pattern = {"^" * (path in endings) + path: rank for path, rank in ranks.items() if rank != usual}
    scaling = {"r": usual, "lora_alpha": usual, "rank_pattern": pattern, "alpha_pattern": pattern, "use_rslora": False}
    holders = [own for own in adapters if any(module.path.startswith(prefix) for module in own.modules.values())]
    return scaling | _targets([own.configs.get(prefix, {}) for own in holders], list(ranks))


def _targets(configs: list[Config], paths: list[str]) -> Config:
    """The inputs' own words where they select just the modules that any of them has, and otherwise every path."""
    targets = [config.get("target_modules") or [] for config in configs]
    filters = [{name: config.get(name) for name in _FILTERS} for config in configs]
    if all(targets) and filters.count(filters[0]) == len(filters):
        if targets.count(targets[0]) == len(targets):
            return {"target_modules": targets[0], **filters[0]}
        if all(type(own) is list for own in targets):
            return {"target_modules": sorted({str(name) for own in targets for name in own}), **filters[0]}
    return {"target_modules": sorted(paths), **dict.fromkeys(_FILTERS)}


def _embedded(stated: Config, modules: Sequence[Factors], adapters: Sequence[Adapter]) -> str:
    """A pipeline's settings each begin with their component's name, as in `unet.r`."""
    is_pipeline = any("." in key for key in stated)
    prefixes = {own.module.path.partition(".")[0] + "." for own in modules} if is_pipeline else {""}
    for prefix in sorted(prefixes):
        known = next((own.configs[prefix] for own in reversed(adapters) if prefix in own.configs), {})
        settings = known | _settings(prefix, modules, adapters)
        stated = _updated(stated, {prefix + name: value for name, value in settings.items()})
    return json.dumps(stated, indent=2, sort_keys=True)


def _kohya(metadata: dict[str, str], modules: Sequence[Factors], alpha: int | None) -> dict[str, str]:
    """kohya gives convolutions with a kernel a rank of their own."""

    def rank_of(group: Sequence[Factors]) -> str:
        return str(group[0].rank) if len({own.rank for own in group}) == 1 else "Dynamic"

    kernels = [own for own in modules if set(own.shapes["down"][2:]) - {1}]
    rank = rank_of([own for own in modules if own not in kernels] or kernels)
    changed = {"ss_network_dim": rank, "ss_network_alpha": str(alpha or rank)}
    with suppress(EmacliError, KeyError):  # no loader needs the arguments, so they may be missing or not JSON
        arguments = parse_mapping(metadata["ss_network_args"], "ss_network_args")
        arguments |= {"conv_dim": rank_of(kernels), "conv_alpha": str(alpha or rank_of(kernels))} if kernels else {}
        changed["ss_network_args"] = json.dumps({k: v for k, v in arguments.items() if k not in _BY_BLOCK})
    return changed
