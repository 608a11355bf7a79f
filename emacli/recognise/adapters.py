"""What a LoRA's config or metadata says about it."""

import re
from typing import Any

from emacli.recognise.description import Description
from emacli.tensors.records import entries, number


def adapter_settings(description: Description) -> dict[str, Any]:
    is_beside = description.place.is_folder or description.save.is_standard_file
    config = entries(description.facts.file("adapter_config.json") if is_beside else None)
    metadata = description.checkpoint.metadata
    settings = {name: config.get(name) for name in ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora")}
    settings |= {name: number(metadata.get(name)) for name in ("ss_network_dim", "ss_network_alpha")}
    embedded = re.findall(r'"([\w.]*(?:\br|lora_alpha))": ?([\d.]+)', metadata.get("lora_adapter_metadata", ""))
    return {name: value for name, value in (settings | dict(embedded)).items() if value is not None}
