"""Tells a file that repeats another from one that belongs to another run."""

from zlib_ng.zlib_ng import crc32

from emacli.conventions.filenames import ALIAS
from emacli.gather import blocks, same_values
from emacli.notes import Notes
from emacli.series.saves import Save
from emacli.series.table import OFFSET, Table

SAMPLED = 24


def fingerprint(save: Save) -> int:
    """Cheap, and equal for equal weights: the first values of a few tensors spread over the model."""
    table, total = save.inputs[-1].table, 0
    names = sorted(table.layout.names)
    for name in names[:: -(len(names) // SAMPLED + 1)]:
        for block in blocks(table.tensor(table.layout.rows[name]), most=64):
            total = crc32(block.data, total)
    return total


def drop_repeats(saves: list[Save], notes: Notes) -> list[Save]:
    """Keep one of each set of equal checkpoints, a numbered one if possible."""
    if len(saves) < 2:
        return saves
    kept: dict[int, list[Save]] = {}
    for save in sorted(saves, key=lambda save: (bool(ALIAS.search(save.place.name)), save.step is None)):
        similar = kept.setdefault(fingerprint(save), [])
        twins = (other for other in similar if save.step in (None, other.step) and _same_weights(save, other))
        if twin := next(twins, None):
            twin.positions += save.positions
            notes.note(f"{save} repeats {twin}, and counts once" if str(save) != str(twin) else f"{save} counts once")
        else:
            similar.append(save)
    survivors = {save for similar in kept.values() for save in similar}
    return [save for save in saves if save in survivors]


def _same_weights(a: Save, b: Save) -> bool:
    if [(i.is_average, i.index) for i in a.inputs] != [(i.is_average, i.index) for i in b.inputs]:
        return False
    if a.hints.sigma_rels != b.hints.sigma_rels:
        return False
    return all(_same_tables(x.table, y.table) for x, y in zip(a.inputs, b.inputs, strict=True))


def _same_tables(a: Table, b: Table) -> bool:
    checksummed = a.layout is b.layout and a.crcs.all() and not a.special and not b.special
    if checksummed and (a.crcs == b.crcs).all() and (a.places[:, OFFSET] == b.places[:, OFFSET]).all():
        return True
    if a.layout.rows.keys() != b.layout.rows.keys():
        return False
    return all(same_values(a.tensor(row), b.tensor(b.layout.rows[name])) for name, row in a.layout.rows.items())
