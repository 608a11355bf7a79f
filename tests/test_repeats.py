"""Telling the saves of a soup apart, when they share nearly all their weights."""

import random

import pytest
import torch
from helpers import planned, save

from emacli.storage import sources


def soup(changes, suffix="safetensors"):
    """One file for each change to a frozen model: a tensor's number, an element and its value."""
    paths = []
    for number, (tensor, element, value) in enumerate(changes):
        state = {f"blocks.{n:02}.weight": torch.full((20_000,), float(n)) for n in range(30)}
        state[f"blocks.{tensor:02}.weight"][element] = value
        paths.append(save(f"{chr(97 + number)}_model.{suffix}", state))
    return paths


@pytest.mark.parametrize(("tensor", "element"), [(0, 0), (1, 0), (14, 3), (1, 19_999), (28, 10_000)])
def test_a_frozen_backbone_is_not_read_for_each_pair(tensor, element, monkeypatch):
    paths = soup([(tensor, element, -n) for n in range(1, 17)])
    counts, read = [], sources._read_at
    monkeypatch.setattr(sources, "_read_at", lambda *arguments: counts.append(read(*arguments)) or counts[-1])
    assert len(planned(paths).inputs) == 16
    assert sum(counts) < (2.2 if element > 100 else 0.2) * 30 * 20_000 * 4


@pytest.mark.parametrize("seed", range(4))
def test_only_equal_saves_count_once(seed):
    draw = random.Random(seed)
    changes = [(draw.choice([2, 17]), draw.choice([0, 19_000]), draw.choice([-1, -2])) for _ in range(12)]
    paths = soup(changes, ["safetensors", "pt"][seed % 2])
    firsts = {paths[changes.index(change)] for change in changes}
    assert {own.path for own in planned(paths).inputs} == firsts
