"""What torch and adapters add to the names of tensors."""

import re
from collections.abc import Iterable, Sequence

WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_fpw_module|_forward_module)\."
)
BATCH_NORM = ("running_mean", "running_var", "num_batches_tracked")


def may_hold_adapter(names: Iterable[str]) -> bool:
    """Far quicker than parsing the names, and most models have none."""
    joined = " ".join(names)
    return any(hint in joined for hint in ("lora", "dora_", "hada_", "lokr_"))


def unwrapped(names: Iterable[str], leading: Sequence[str] = ("module.",)) -> list[str]:
    """Names without wrapper prefixes. A leading `module.` is a wrapper only if every name has it."""
    plain = list(names)
    joined = "".join(plain)
    if "_module." in joined or "_orig_mod." in joined:
        plain = [WRAPPERS.sub("", name) for name in plain]
    while plain and (prefix := next((p for p in leading if all(n.startswith(p) for n in plain)), None)):
        plain = [name[len(prefix) :] for name in plain]
    return plain
