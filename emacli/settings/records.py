"""Options as frozen records. They are parsed once, so bad usage is refused before any file is read."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from emacli.base import limits
from emacli.base.answers import Change
from emacli.base.errors import UsageError
from emacli.base.spelling import option
from emacli.settings.options import PathLike, globs, one_number, whole_numbers
from emacli.tensors import dtypes
from emacli.tensors.dtypes import DType

OUTPUT_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64"}
Given = Mapping[str, Any]


def whole_number(given: Given, name: str, least: int) -> int | None:
    if name not in given:
        return None
    one_number(name, given[name])
    return whole_numbers(name, given[name], least)[0]


@dataclass(frozen=True)
class Reading:
    """Which weights and steps the files hold."""

    source: str | None = None
    module: str | None = None
    frozen: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    trainer: str | None = None
    step_from: str | None = None
    steps: tuple[int, ...] | None = None
    steps_per_epoch: int | None = None
    metric: str | None = None
    config_from: str | None = None
    check: bool = True

    @property
    def for_describing(self) -> object:
        return self.trainer, self.frozen

    @staticmethod
    def parse(given: Given) -> "Reading":
        rule = given.get("step_from")
        if rule is not None:
            _check_step_rule(rule)
            if "steps" in given:
                raise UsageError(f"{option('steps')} and {option('step_from')} cannot be used together")
        return Reading(
            source=given.get("source"),
            module=given.get("module"),
            frozen=globs(given.get("frozen")),
            exclude=globs(given.get("exclude")),
            trainer=os.fspath(given["trainer"]) if "trainer" in given else None,
            step_from=rule,
            steps=tuple(whole_numbers("steps", given["steps"], 0)) if "steps" in given else None,
            steps_per_epoch=whole_number(given, "steps_per_epoch", 1),
            metric=given.get("metric"),
            config_from=os.fspath(given["config_from"]) if "config_from" in given else None,
            check="no_check" not in given,
        )


def _check_step_rule(rule: str) -> None:
    kind, _, text = rule.partition(":")
    if kind not in ("key", "name") or not text:
        raise UsageError(
            f"{option('step_from', rule)}: expected key:PATH or name:REGEX, as in key:meta.iter or 'name:_n(\\d+)'"
        )
    try:
        re.compile(text if kind == "name" else "")
    except re.error as error:
        raise UsageError(f"{option('step_from', rule)}: not a regular expression ({error})") from None


@dataclass(frozen=True)
class Selection:
    """Which saves of a series go in."""

    start_step: int | None = None
    from_step: int | None = None
    to_step: int | None = None
    every: int | None = None
    last: int | None = None
    best: int | None = None
    minimize: bool | None = None
    metrics: str | None = None

    @staticmethod
    def parse(given: Given) -> "Selection":
        if ("best" in given) != ("metric" in given):
            raise UsageError(
                f"{option('best')} and {option('metric')} go together, as in {option('best', 3)} "
                f"{option('metric', 'eval_loss')}"
            )
        if "metrics" in given and "best" not in given:
            raise UsageError(
                f"{option('metrics')} gives the scores for {option('best')} and {option('metric')}. Add those"
            )
        if "minimize" in given and "maximize" in given:
            raise UsageError(
                f"{option('minimize', True)} and {option('maximize', True)} contradict each other",
                Change("lower is better", {"maximize": None}),
                Change("higher is better", {"minimize": None}),
            )
        return Selection(
            start_step=whole_number(given, "start_step", 0),
            from_step=whole_number(given, "from_step", 0),
            to_step=whole_number(given, "to_step", 0),
            every=whole_number(given, "every", 1),
            last=whole_number(given, "last", 1),
            best=whole_number(given, "best", 1),
            minimize=True if "minimize" in given else False if "maximize" in given else None,
            metrics=os.fspath(given["metrics"]) if "metrics" in given else None,
        )

    @property
    def by_step(self) -> list[str]:
        """The options in use that need steps."""
        return [name for name in ("start_step", "from_step", "to_step", "every") if getattr(self, name) is not None]


@dataclass(frozen=True)
class TensorRules:
    """What happens to each tensor."""

    copy: tuple[str, ...] = ()
    average: tuple[str, ...] = ()
    buffers: Literal["average", "copy"] | None = None
    copy_missing: bool = False
    dtype: DType | None = None
    lora: Literal["factors", "product"] | None = None
    lora_rank: int | None = None

    @staticmethod
    def parse(given: Given) -> "TensorRules":
        dtype = None
        if "dtype" in given:
            name = str(given["dtype"]).lower().removeprefix("torch.")
            if OUTPUT_DTYPES.get(name, name) not in OUTPUT_DTYPES.values():
                raise UsageError(
                    f"{option('dtype', given['dtype'])}: expected one of {', '.join(OUTPUT_DTYPES.values())}"
                )
            dtype = dtypes.BY_NAME[OUTPUT_DTYPES.get(name, name)]
        copy, average = globs(given.get("copy")), globs(given.get("average"))
        return TensorRules(
            copy,
            average,
            given.get("buffers"),
            given.get("missing") == "copy",
            dtype,
            given.get("lora"),
            whole_number(given, "lora_rank", 1),
        )


@dataclass(frozen=True)
class Writing:
    """The output's names and files."""

    keys: Literal["plain", "ema", "both"] = "plain"
    ema_suffix: str = "_ema"
    ema_modules: tuple[str, ...] = ()
    keep_prefix: bool = False
    shard_size: int | None = None
    bundle: bool = False
    format: Literal["dcp"] | None = None
    force: bool = False
    dry_run: bool = False
    report: PathLike | None = field(default=None, hash=False)

    @staticmethod
    def parse(given: Given) -> "Writing":
        keys, suffix = given.get("keys", "plain"), given.get("ema_suffix", "_ema")
        if keys == "plain" and ("ema_suffix" in given or "ema_module" in given):
            raise UsageError(
                f"{option('ema_suffix')} and {option('ema_module')} need {option('keys', 'ema')} or "
                f"{option('keys', 'both')}",
                Change("only the average, under the suffixed names", {"keys": "ema"}),
                Change("the raw weights too", {"keys": "both"}),
            )
        if not suffix or "." in suffix:
            raise UsageError(f"{option('ema_suffix', suffix)}: expected text without dots, such as _ema2")
        if "bundle" in given and (keys != "plain" or "dtype" in given or "keep_prefix" in given):
            raise UsageError(
                f"{option('bundle', True)} keeps the checkpoint's own names and types: drop {option('keys')}, "
                f"{option('dtype')}, {option('keep_prefix', True)}"
            )
        if "bundle" in given and "format" in given:
            raise UsageError(
                f"{option('bundle', True)} keeps the checkpoint's own format, and {option('format')} writes the "
                "weights alone. Drop one"
            )
        return Writing(
            keys=keys,
            ema_suffix=suffix,
            ema_modules=globs(given.get("ema_module")),
            keep_prefix="keep_prefix" in given,
            shard_size=size_in_bytes("max_shard_size", given["max_shard_size"]) if "max_shard_size" in given else None,
            bundle="bundle" in given,
            format=given.get("format"),
            force="force" in given,
            dry_run="dry_run" in given,
            report=given.get("report"),
        )


def size_in_bytes(name: str, text: object) -> int:
    size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(i?))?B?", str(text).strip(), re.I)
    if not size or not float(size[1]):
        raise UsageError(f"{option(name, text)}: expected a size such as 5GB, 500MB or 2GiB")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** " KMGT".index((size[2] or " ").upper()))


@dataclass(frozen=True)
class Running:
    device: str = "auto"
    threads: int | None = None
    distributed: bool = False

    @staticmethod
    def parse(given: Given) -> "Running":
        device, threads = str(given.get("device", "auto")), whole_number(given, "threads", 1)
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d{0,2}))?", device):
            raise UsageError(f"{option('device', device)}: expected auto, cpu, cuda or cuda:N")
        if threads and threads > limits.THREADS:
            raise UsageError(f"{option('threads', threads)}: over the limit of {limits.THREADS:,}")
        return Running(device, threads, "distributed" in given)
