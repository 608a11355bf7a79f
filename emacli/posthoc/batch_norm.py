"""Finds BatchNorm statistics that an average stores but has never updated."""

from dataclasses import replace

from emacli.base.text import counted
from emacli.manifest import WeightSet
from emacli.recognise import values
from emacli.recognise.description import Description
from emacli.recognise.explanation import STRUCTURE
from emacli.tensors.names import BATCH_NORM
from emacli.tensors.records import Weight


def with_live_statistics(description: Description, average: WeightSet, module: str | None) -> WeightSet:
    """Layers that still have a mean of 0 and a variance of 1 take the raw weights' statistics, if those have moved."""
    partner = next((own for own in description.sets if own.location == average.shadows and not own.is_average), None)
    if not average.stored or not partner:
        return average
    prefix = f"{module.rstrip('.')}." if module else ""
    raw = {name.removeprefix(prefix): t for name, t in partner.tensors.items() if name.startswith(prefix)}
    layers = [name.removesuffix("running_mean") for name in average.stored if name.endswith("running_mean")]

    def is_stale(layer: str) -> bool:
        return _is_initial(average.tensors, layer) is True and _is_initial(raw, layer) is False

    if not any(map(is_stale, values.spread(layers))):
        return average
    stale = list(filter(is_stale, layers))
    evidence = f"the average holds the initial statistics in {counted(len(stale), 'layer')}, and the raw weights do not"
    description.explanation.decided(
        description.place,
        f"statistics of {average.name}",
        partner.location,
        STRUCTURE,
        evidence,
        f"--source .{average.location}",
    )
    names = {layer + leaf for layer in stale for leaf in BATCH_NORM} & raw.keys() & average.tensors.keys()
    return replace(
        average,
        tensors=average.tensors | {name: raw[name] for name in names},
        stored={name: stored for name, stored in average.stored.items() if name not in names},
    )


def _is_initial(tensors: dict[str, Weight], layer: str) -> bool | None:
    mean, variance = tensors.get(layer + "running_mean"), tensors.get(layer + "running_var")
    if not mean or not variance or {mean.dtype.kind, variance.dtype.kind} != {"float"}:
        return None
    return not values.head(mean).any() and bool((values.head(variance) == 1).all())
