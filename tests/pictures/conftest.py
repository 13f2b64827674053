import functools

import dialects
import pytest
import seeing
from scripted import Script

from mlx_expert_pager.model.vision.tower import Tower


@pytest.fixture(scope="session")
def sighted(tmp_path_factory):
    """The folder of a tiny model that sees, by its family."""
    return functools.cache(lambda name: seeing.make(tmp_path_factory.mktemp("v") / name, name))


@pytest.fixture
def encoded(monkeypatch):
    """The names of the pictures that have gone through a tower."""
    names, encode = [], Tower.encode

    def counting(tower, placed, *more):
        names.append(placed.picture.name)
        return encode(tower, placed, *more)

    monkeypatch.setattr(Tower, "encode", counting)
    return names


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """One in MLX's layout with a real chat template, by the template's name. It needs no torch."""

    def make(name):
        folder = dialects.make(tmp_path_factory.mktemp("v") / name, name)
        return seeing.add_tower(folder, **seeing.TINY)

    return functools.cache(make)


@pytest.fixture
def script(monkeypatch):
    return Script(monkeypatch)
