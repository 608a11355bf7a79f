"""Tells a save that repeats another from one that only resembles it."""

from zlib_ng.zlib_ng import crc32

from emacli.recognise.claims import STRUCTURE, Exclusion, Resolver
from emacli.recognise.members import Member
from emacli.tensors.gather import blocks, same_values
from emacli.tensors.table import OFFSET, Table

SAMPLED = 24
MOST_DIGESTED, MOST_SHARDED = 4096, 64  # tensors


def fingerprint(table: Table) -> int:
    """Cheap, and equal for equal weights: the first values of a few tensors spread over the model."""
    names = sorted(table.layout.names)
    return _crc_of_heads(table, names[:: -(len(names) // SAMPLED + 1)], 64)


def digest(table: Table) -> int:
    """Of the first values of every tensor, so that a small head behind a frozen backbone counts too."""
    names = table.layout.names
    stride = -(-len(names) // (MOST_SHARDED if table.special else MOST_DIGESTED))
    return _crc_of_heads(table, sorted({*names[::stride], *names[-8:]}), 256)


def _crc_of_heads(table: Table, names: list[str], length: int) -> int:
    total = 0
    for name in names:
        for block in blocks(table.tensor(table.layout.rows[name]), most=length):
            total = crc32(block.data, total)
    return total


def drop_repeats(members: list[Member], resolver: Resolver) -> list[Member]:
    """Keep one of each set of equal saves, a numbered one if possible. Different steps are never a repeat."""
    kept: dict[int, list[Member]] = {}
    repeats = set()
    usable = [member for member in members if member.terms] if len(members) > 1 else []
    for member in sorted(usable, key=lambda m: (m.name.is_alias, m.step is None, not m.name.counters)):
        similar = kept.setdefault(fingerprint(member.terms[-1].table), [])
        twins = (other for other in similar if member.step in (None, other.step) and _same_weights(member, other))
        if twin := next(twins, None):
            twin.positions += member.positions
            twin.metric = member.metric if twin.metric is None else twin.metric
            repeats.add(member)
            resolver.leave_out([member], Exclusion(f"it repeats {twin}, and counts once", STRUCTURE, is_weights=False))
        else:
            similar.append(member)
    return [member for member in members if member not in repeats]


def _same_weights(a: Member, b: Member) -> bool:
    def profiles(member: Member) -> list[object]:
        return [
            (t.weights.is_average, t.weights.index, t.weights.sigma_rel, member.traits.profile) for t in member.terms
        ]

    return profiles(a) == profiles(b) and all(
        _same_tables(x.table, y.table) for x, y in zip(a.terms, b.terms, strict=True)
    )


def _same_tables(a: Table, b: Table) -> bool:
    checksummed = a.layout is b.layout and a.crcs.all() and b.crcs.all() and not a.special and not b.special
    if checksummed and (a.crcs == b.crcs).all() and (a.places[:, OFFSET] == b.places[:, OFFSET]).all():
        return True
    if a.layout.rows.keys() != b.layout.rows.keys():
        return False
    # From the end, where a trained head lies behind a frozen backbone.
    return all(
        same_values(a.tensor(row), b.tensor(b.layout.rows[name])) for name, row in reversed(a.layout.rows.items())
    )
