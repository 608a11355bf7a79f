"""The networks of a save besides the chosen one. A folder or bundle averages them along."""

import re

from emacli.manifest import Companion, WeightSet
from emacli.recognise.description import Description, without
from emacli.recognise.parts import Part
from emacli.settings.records import Reading
from emacli.tensors.gather import same_values


def prefix_of(location: str) -> str:
    return ("top" if location == "." else location) + "/"


def other_networks(
    description: Description, chosen: WeightSet | None, source: str | None, reading: Reading, purpose: str
) -> dict[str, WeightSet]:
    """By location. With `--source ema`, a network that has an average of its own gives that."""
    found = {}
    for network in all_others(description, chosen, keeps_copies=purpose == "bundle"):
        average = _average_of(description, network) if source and source != "raw" else None
        found[network.location] = without(average or network, reading.exclude, prefix_of(network.location))
    is_whole = not reading.module and (source is None or re.fullmatch(r"raw|ema\d*", source))
    return {location: weights for location, weights in found.items() if weights.tensors and is_whole}


def all_others(description: Description, chosen: WeightSet | None, keeps_copies: bool = False) -> list[WeightSet]:
    """Every usable network but the chosen one. A copy of the raw weights counts only with `keeps_copies`."""
    taken = () if chosen is None else (chosen.location, chosen.shadows)
    lead = description.named("raw") if chosen else None
    return [
        network
        for network in description.sets + description.loose
        if not network.is_average and not network.problem and network.location not in taken
        if any(tensor.dtype.averages for tensor in network.tensors.values())
        if keeps_copies or lead is None or lead is network or not _is_copy(network, lead)
    ]


def _is_copy(network: WeightSet, lead: WeightSet) -> bool:
    if network.tensors.keys() != lead.tensors.keys():
        return False
    return all(same_values(network.tensors[name], lead.tensors[name]) for name in list(lead.tensors)[::-1][:4])


def _average_of(description: Description, network: WeightSet) -> WeightSet | None:
    return next((s for s in description.sets if s.is_average and s.shadows == network.location and not s.problem), None)


def placed(description: Description, location: str, lead: Part | None, for_bundle: bool) -> Companion:
    """Where a network goes: in a file of its own it stays there, and otherwise it gets a subfolder."""
    network = next(s for s in description.sets + description.loose if s.location == location and not s.is_average)
    slot = (_average_of(description, network) if for_bundle else None) or network
    part, prefix = description.save.part_at(network.path), prefix_of(location)
    shares_its_part = any(
        other is not network and not other.is_average and description.save.part_at(other.path) is part
        for other in description.sets
    )
    if part and part is not lead and description.save.is_nested:
        relative = path_in_output(part, lead)
        folder = relative if part.place.is_folder else relative.rpartition("/")[0]
        if not part.is_standard and not part.place.is_folder and not part.place.name.endswith(".json"):
            return Companion(prefix, slot, folder, None, {relative: part.checkpoint.files[0]})
        if not shares_its_part and (folder or part.is_standard):
            return Companion(prefix, slot, folder and folder + "/", part.place if part.is_standard else None, {})
    return Companion(prefix, slot, re.sub(r"[^\w-]+", "_", prefix[:-1]) + "/", None, {})


def path_in_output(part: Part, lead: Part | None) -> str:
    """The main model's own folder becomes the top of the output."""
    top = "" if lead is None else lead.relative if lead.place.is_folder else lead.relative.rpartition("/")[0]
    return part.relative.removeprefix(top + "/")
