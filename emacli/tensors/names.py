"""What torch and adapters add to the names of tensors."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_fpw_module|_forward_module)\."
)
BATCH_NORM = ("running_mean", "running_var", "num_batches_tracked")


def mentions(names: Iterable[str], *texts: str, any_case: bool = False) -> bool:
    """Whether any name holds any of the texts. Each name counts as having a dot at both ends."""
    return _mentions(tuple(names), texts, any_case)


@lru_cache(maxsize=32)  # the saves of a run have the same names
def _mentions(names: tuple[str, ...], texts: tuple[str, ...], any_case: bool) -> bool:
    joined = "." + ". .".join(names) + "."
    joined = joined.lower() if any_case else joined
    return any(text in joined for text in texts)


def may_hold_adapter(names: Iterable[str]) -> bool:
    """Far quicker than parsing the names, and most models have none."""
    return mentions(names, "lora", "dora_", "hada_", "lokr_")


def unwrapped(names: Iterable[str], leading: Sequence[str] = ("module.",)) -> list[str]:
    """Names without wrapper prefixes. A leading `module.` is a wrapper only if every name has it."""
    plain = list(names)
    if mentions(plain, "_module.", "_orig_mod."):
        plain = [WRAPPERS.sub("", name) for name in plain]
    while plain and (prefix := next((p for p in leading if all(n.startswith(p) for n in plain)), None)):
        plain = [name[len(prefix) :] for name in plain]
    return plain
