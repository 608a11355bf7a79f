"""Flat buckets of master weights, as in Megatron's `dp_reshardable` format, are averaged element by element."""

import pytest
import torch
from helpers import assert_close, assert_same_bits, load_dcp, refusal, save_dcp, weighted
from sharded_saves import cut

import emacli

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
BUCKET = "chained_0.optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_(torch.bfloat16, torch.float32).bucket_idx_0"
MASTERS, NAMES, THIRDS = f"{BUCKET}.param", ("a.weight", "b.weight"), [1 / 3] * 3


def save_step(step, order=NAMES, padding=0.0, rank_edges=(), more=None):
    """Each weight takes 40 of 64 places."""
    torch.manual_seed(step)
    masters = {name: torch.randn(2, 20) for name in NAMES}
    flat = torch.cat([part for name in order for part in (masters[name].flatten(), torch.full((24,), padding))])
    edges = sorted({*range(64, len(flat), 64), *range(40, len(flat), 64), *rank_edges})
    model = {name: cut(tensor.bfloat16(), [1], []) for name, tensor in masters.items()}
    optimizer = {MASTERS: cut(flat, edges), f"{BUCKET}.exp_avg": cut(flat * 2, edges)}
    save_dcp(f"run/iter_{step}", model | optimizer | (more or {}))
    return masters


def masters_in(folder):
    return dict(zip(NAMES, load_dcp(folder)[MASTERS].view(2, 64)[:, :40].reshape(2, 2, 20), strict=True))


@pytest.mark.parametrize("paddings", [(float("nan"), 0.0, float("inf")), (3e38, 1e14, -3e38)])
def test_padding_and_the_number_of_ranks_do_not_matter(paddings, small_chunks):
    small_chunks(slab=64)
    edges = [(), (32, 96), (43, 86)]
    states = [save_step(n + 1, padding=paddings[n], rank_edges=edges[n]) for n in range(3)]
    report = emacli.average("run", "bundle", bundle=True)
    assert_close(masters_in("bundle"), weighted(states, THIRDS))
    alone = emacli.average("run", "weights", format="dcp")
    assert_same_bits({name: load_dcp("bundle")[name] for name in NAMES}, load_dcp("weights"))
    assert not report.warnings
    assert [own.distance for own in report.inputs] == pytest.approx([own.distance for own in alone.inputs])


@pytest.mark.parametrize(
    ("order", "reason"),
    [(NAMES[::-1], "'a.weight' is not at its place in"), (NAMES * 2, "has another size")],
)
def test_another_layout_is_refused(order, reason):
    save_step(1, order), save_step(2)
    message = refusal("run", "bundle", bundle=True)
    assert message.startswith("run/iter_1") and reason in message and MASTERS in message


def test_a_save_without_its_optimizer_is_refused():
    save_dcp("run/iter_1", {name: torch.randn(2, 20).bfloat16() for name in NAMES})
    save_step(2)
    assert f"it lacks {MASTERS}" in refusal("run", "bundle", bundle=True)


def test_a_bucket_that_only_an_older_save_has_is_refused():
    save_step(1, more={MASTERS.replace("bucket_idx_0", "bucket_idx_1"): torch.randn(64)}), save_step(2)
    assert "bucket_idx_1.param" in refusal("run", "bundle", bundle=True)


def test_masters_of_no_weight_are_averaged_only_without_checks():
    states = [save_step(step, more={name: torch.randn(2, 20) for name in NAMES}) for step in (1, 2, 3)]
    assert "round to none of its weights" in refusal("run", "bundle", bundle=True)
    emacli.average("run", "bundle", bundle=True, no_check=True)
    assert_close(masters_in("bundle"), weighted(states, THIRDS))


@pytest.mark.parametrize(
    ("option", "value"), [("copy", "a.*"), ("exclude", "a.*"), ("module", "a"), ("missing", "copy")]
)
def test_options_for_some_of_the_weights_are_refused(option, value):
    save_step(1), save_step(2)
    assert f"no names, so --{option}" in refusal("run", "bundle", bundle=True, **{option: value})


def test_nan_in_a_weight_is_still_refused():
    save_step(1, more={"c.weight": torch.full((3,), torch.nan)}), save_step(2, more={"c.weight": torch.ones(3)})
    assert "'c.weight' holds NaN" in refusal("run", "bundle", bundle=True)


def test_the_masters_stay_if_an_ema_takes_the_average():
    for step in (1, 2):
        sets = {own: {name: torch.randn(2, 20).bfloat16() for name in NAMES} for own in ("model", "ema")}
        save_dcp(f"run/iter_{step}", sets | {name: torch.randn(128) for name in (MASTERS, f"{BUCKET}.exp_avg")})
    emacli.average("run", "bundle", bundle=True)
    bundle, newest = load_dcp("bundle"), load_dcp("run/iter_2")
    assert [name for name in newest if not bundle[name].equal(newest[name])] == [f"ema.{name}" for name in NAMES]


def test_watch_is_refused():
    save_step(1)
    assert "watch cannot" in refusal("run", "bundle", emacli.watch, bundle=True, once=True)


def test_tune_scores_the_weights_and_bundles_the_masters():
    states, scores = [save_step(step) for step in (1, 2, 3)], iter(range(9))
    model = {name: torch.zeros(2, 20) for name in NAMES}
    emacli.tune("run", "bundle", lambda _: next(scores), model=model, last=[2, 3], maximize=True, bundle=True)
    assert_close(masters_in("bundle"), weighted(states, THIRDS))
