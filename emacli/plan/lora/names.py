"""Which tensors belong to an adapter, by the names that PEFT, kohya, diffusers and LyCORIS give them."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from emacli.tensors.names import may_hold_adapter

# After the role may come PEFT's name for the adapter, as in `q.lora_A.default.weight`.
_PART = re.compile(
    r"(?P<path>.*?)(?P<role>lora(?:_linear_layer)?[._](?P<side>(?:embedding_)?[AB]|[ab]|down|up)"
    r"|lora_(?:mid|E|magnitude_vector)|dora_scale|hada_(?:w[12]_[ab]|t[12])|lokr_(?:w[12](?:_[ab])?|t2))"
    r"(?P<adapter>\.[^.]+)??(?P<leaf>\.weight|\.bias)?"
)
_VARIANTS = {
    "lora_magnitude_vector": "DoRA",
    "dora_scale": "DoRA",
    "hada_": "LoHa",
    "lokr_": "LoKr",
    "lora_mid": "a Tucker decomposition",
    "lora_E": "AdaLoRA",
}


@dataclass
class Module:
    """The names of one adapted layer's tensors."""

    path: str
    parts: dict[str, str] = field(default_factory=dict)  # by role: down, up, bias, or a variant's own
    alpha: str | None = None
    spelling: str = ""  # of its down factor, which tells whose names these are

    @property
    def variant(self) -> str | None:
        return next((name for start, name in _VARIANTS.items() for role in self.parts if role.startswith(start)), None)

    @property
    def alpha_name(self) -> str:
        return f"{self.path}.alpha"

    @property
    def names(self) -> list[str]:
        return [*self.parts.values(), *filter(None, [self.alpha])]


@lru_cache(maxsize=4)  # a plan asks several times
def find_modules(tensors: tuple[str, ...]) -> dict[str, Module]:
    names, modules = dict.fromkeys(tensors), dict[str, Module]()
    if not may_hold_adapter(names):
        return modules
    for found in filter(None, map(_PART.fullmatch, names)):
        path, role, side = found["path"].rstrip("._"), found["role"], found["side"]
        module = modules.setdefault(path + (found["adapter"] or ""), Module(path))
        if side:
            role = "down" if side.endswith(("A", "a", "down")) else "up"
        if role == "down":
            module.spelling = found["role"].replace("embedding_", "")
        if found["leaf"] == ".bias":
            role = "bias" if role == "up" else f"{role}.bias"
        module.parts[role] = found[0]
        module.alpha = module.alpha_name if module.alpha_name in names else None
    return modules
