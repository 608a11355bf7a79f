"""Chooses between the factors and their product, and refuses where neither would be right."""

from collections.abc import Sequence

from emacli.base.answers import Change
from emacli.base.errors import EmacliError, UsageError
from emacli.base.spelling import option
from emacli.manifest import Manifest
from emacli.plan.coefficients import Weighing
from emacli.plan.lora import kinship
from emacli.plan.lora.adapter import PEFT_PREFIX, Adapter, check_same_base, differing_form, differing_setting
from emacli.settings.parse import Settings

FACTORS = Change("an approximation: average the factors one by one", {"lora": "factors", "lora_rank": None})


def reason_for_product(
    adapters: list[Adapter], manifest: Manifest, weighing: Weighing, settings: Settings
) -> str | None:
    """Why the updates must be averaged. None if there are no adapters, or if their factors will do."""
    if weighing.inputs[-1].recorded:
        return None
    rules = settings.tensors
    if rules.lora == "factors" and rules.lora_rank:
        raise UsageError(
            f"{option('lora_rank')} truncates the product, so it cannot go with {option('lora', 'factors')}",
            Change("truncate the product", {"lora": None}),
        )
    asked = option("lora_rank") if rules.lora_rank else option("lora", "product") if rules.lora == "product" else None
    if plain := next((adapter for adapter in adapters if not adapter.modules), None):
        if asked:
            as_weights = Change("average them as plain weights", {"lora": None, "lora_rank": None})
            raise EmacliError(
                f"{plain}: it has no LoRA factors, such as lora_A or lora_down. Leave out {asked}",
                *[as_weights] * (not any(adapter.modules for adapter in adapters)),
            )
        return None
    if settings.reading.check:
        check_same_base(weighing.inputs)
    if rules.lora == "factors":
        return None
    reason = f"{asked} asks for the product" if asked else _against_factors(adapters, manifest, weighing, settings)
    if reason:
        _check_has_product(adapters, reason)
    return reason


def _against_factors(adapters: list[Adapter], manifest: Manifest, weighing: Weighing, settings: Settings) -> str | None:
    if difference := next(filter(None, (differing_form(own, adapters[-1]) for own in adapters[:-1])), None):
        return difference
    is_timed, total = settings.method.is_timed, weighing.coefficients[0].sum()
    if not is_timed and abs(total - 1) > 1e-6:
        return f"the coefficients sum to {total:.6g}"
    summed = [adapters[index] for index in weighing.read]
    if len(summed) == 1 or kinship.are_related(summed, is_timed or kinship.is_series(summed, manifest)):
        return None
    return None if kinship.share_their_down_factors(summed) else "the factors are not those of one run"


def _check_has_product(adapters: Sequence[Adapter], reason: str) -> None:
    for adapter in adapters:
        obstacles = (_obstacle(adapter, key) for key in adapter.modules)
        if obstacle := adapter.input.adapter.get("obstacle") or next(filter(None, obstacles), None):
            raise EmacliError(
                f"{adapter}: {obstacle}, so no adapter holds the exact sum, and {reason}. Merge each into its base "
                f"model and average those, or accept an approximation with {option('lora', 'factors')}",
                *by_factors(adapters),
            )
    for adapter in adapters[:-1]:
        if _dialects(adapter).isdisjoint(_dialects(adapters[-1])):
            ours, theirs = (next(iter(own.modules.values())).names[0] for own in (adapter, adapters[-1]))
            raise EmacliError(
                f"{adapter} and {adapters[-1]} name their factors for different loaders: '{ours}' and '{theirs}'. "
                "Convert them to one format first"
            )


def by_factors(adapters: Sequence[Adapter]) -> list[Change]:
    """The answer that averages the factors, if they are alike enough for that."""
    newest = adapters[-1]
    shapes = [dict(zip(a.input.table.layout.names, a.input.table.layout.shapes, strict=True)) for a in adapters]
    differ = any(
        differing_form(adapter, newest) or differing_setting(adapter.input, newest.input) for adapter in adapters[:-1]
    )
    return [] if differ or any(other != shapes[-1] for other in shapes) else [FACTORS]


def _obstacle(adapter: Adapter, key: str) -> str | None:
    module = adapter.modules[key]
    if module.variant:
        return f"it uses {module.variant}"
    if module.parts.keys() - {"bias"} != {"down", "up"}:
        return f"'{key}' is not a pair of factors"
    down, up = adapter.part(key, "down"), adapter.part(key, "up")
    if {adapter.part(key, role).dtype.kind for role in module.parts} != {"float"}:
        return f"the factors of '{key}' are not plain floats"
    is_matrix = min(len(down.shape), len(up.shape)) > 1 and set(up.shape[2:]) <= {1} and 0 not in down.shape + up.shape
    if not is_matrix or down.shape[0] != up.shape[1]:  # grouped convolutions, and fused projections
        return f"the factors of '{key}' have shapes {up.shape} and {down.shape}, which do not multiply"
    if "bias" in module.parts and adapter.part(key, "bias").shape != up.shape[:1]:
        return f"the bias of '{key}' does not fit its factors"
    if down.shape == up.shape[::-1] and down.shape[0] > down.shape[1] and not module.alpha and not adapter.configs:
        return f"the factors of '{key}' seem to be stored transposed"
    return None


def _dialects(adapter: Adapter) -> set[tuple[str, bool]]:
    return {(module.spelling, module.path.startswith(PEFT_PREFIX)) for module in adapter.modules.values()}
