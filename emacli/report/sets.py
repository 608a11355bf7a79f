"""Describes weight sets and command lines for a report."""

import math
import os
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from emacli.base.spelling import flag
from emacli.manifest import WeightSet
from emacli.report.schema import SetInfo
from emacli.settings.options import as_text, coefficient_lists, globs
from emacli.storage.urls import public

REPEATED = ("copy", "average", "exclude", "frozen", "ema_module")


def set_info(weights: WeightSet) -> SetInfo:
    own = [weights.tensors[name] for name in weights.stored] if weights.stored else weights.tensors.values()
    kinds = Counter((tensor.dtype, tensor.shape) for tensor in {tensor.identity: tensor for tensor in own}.values())
    sizes: Counter[str] = Counter()
    for (dtype, shape), count in kinds.items():
        sizes[dtype.name] += count * math.prod(shape) * dtype.size
    return SetInfo(
        name=weights.name,
        location=weights.location,
        is_average=weights.is_average,
        swapped=weights.swapped,
        tensors=len(own),
        parameters=sum(count * math.prod(shape) for (_, shape), count in kinds.items()),
        bytes=sizes.total(),
        dtypes=[name for name, _ in sizes.most_common()],
        filled_from_raw=len(weights.tensors) - len(own),
        step=weights.step,
        decay=weights.decay,
        sigma_rel=weights.sigma_rel,
        problem=weights.problem,
    )


def command_line(command: str, paths: Sequence[object], options: Mapping[str, Any], output: object = None) -> str:
    """A shell command that does the same, with URLs free of credentials."""
    return shlex.join(command_words(command, paths, options, output))


def command_words(command: str, paths: Sequence[object], options: Mapping[str, Any], output: object) -> list[str]:
    given = [str(one) for path in paths for one in getattr(path, "given", [path])]  # a loaded run stands for its inputs
    words = ["emacli", command, *(f"./{path}" if path.startswith("-") else path for path in given)]
    for name, value in options.items():
        if value is True:
            words.append(flag(name))
        elif name in REPEATED:
            words += [word for pattern in globs(value) for word in (flag(name), pattern)]
        elif name == "coefficients":
            words += [word for own in coefficient_lists(value) for word in (flag(name), as_text(own))]
        elif value is not None and value is not False:
            words += [flag(name), as_text(value)]
    if output is not None:
        words += ["-o", os.fspath(output) if isinstance(output, str | os.PathLike) else f"<{type(output).__name__}>"]
    return list(map(public, words))
