import mlx.core as mx
import pytest
import tiny
from scripted_fixtures import *  # noqa: F403


@pytest.fixture(scope="session")
def precise(tmp_path_factory):
    """In float32, so that rounding changes no token's experts."""
    return tiny.make(tmp_path_factory.mktemp("precise") / "tiny", bits=None, dtype=mx.float32)
