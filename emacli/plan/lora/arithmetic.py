"""Reads factors, and truncates their product without forming it."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from emacli.profiles.schedules import Floats
from emacli.storage.checksums import Ledger
from emacli.tensors import floats
from emacli.tensors.gather import Gatherer
from emacli.tensors.records import Weight

NOISE = 1e-15  # of a squared singular value, relative to the squared sizes of the factors


class Loss(NamedTuple):
    """Squared Frobenius norms."""

    dropped: float
    whole: float

    @property
    def error(self) -> float:
        return math.sqrt(self.dropped / self.whole) if self.whole else 0.0


def values_of(tensor: Weight, most: int | None = None, ledger: Ledger | None = None) -> NDArray[Any]:
    """The first values in row-major order, or all of them."""
    count = min(math.prod(tensor.shape), most or math.prod(tensor.shape))
    data = np.empty(count * tensor.dtype.size, np.uint8)
    Gatherer(tensor, ledger).read(0, count, data)
    return floats.decode(data, tensor.dtype)


def truncated(up: Floats, down: Floats, rank: int) -> tuple[Floats, Floats, Loss]:
    """The factors of the best approximation of `up @ down` at this rank, each with the root of the singular values.

    If `down @ down.T` is `root @ root.T`, then `up @ root` has the product's singular values and left vectors. So
    every decomposition is of a matrix as small as the factors' rank.
    """
    up_gram, down_gram = up.T @ up, down @ down.T
    # Rows of unit length, so that an input with a small A and a large B is not lost in another's rounding.
    lengths = np.sqrt(np.diag(down_gram))
    lengths = np.where(lengths > 0, lengths, 1)
    spread, axes = np.linalg.eigh(down_gram / np.outer(lengths, lengths))
    root = lengths[:, None] * axes * np.sqrt(spread.clip(0))
    squares, vectors = np.linalg.eigh(root.T @ up_gram @ root)
    squares, vectors = squares[::-1], vectors[:, ::-1]
    squares = np.where(squares > NOISE * len(squares) * (np.diag(up_gram) @ np.diag(down_gram)), squares, 0)
    kept, mix = squares[:rank], root @ vectors[:, :rank]
    mix *= np.where(mix.sum(axis=0) < 0, -1, 1)  # LAPACK's signs vary by CPU, and ranks must join their rows
    inverse = np.divide(1, kept**0.25, out=np.zeros(rank), where=kept > 0)
    loss = Loss(float(squares[rank:].sum()), float(squares.sum()))
    return up @ (mix * inverse), (mix * inverse**3).T @ up_gram @ down, loss
