import gc
import logging

import pytest
import tiny

import shard_tools


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MEP_HOME", str(tmp_path / "home"))
    yield tmp_path / "home"
    gc.collect()  # Closes the models that the test dropped.
    log = logging.getLogger("mep")
    log.handlers, log.propagate = [], True


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    return tiny.make(tmp_path_factory.mktemp("models") / "tiny", num_experts=16)


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    return tiny.make(tmp_path_factory.mktemp("models") / "hybrid", "qwen3_5_moe")


@pytest.fixture(scope="session")
def windowed(tmp_path_factory):
    return tiny.make(tmp_path_factory.mktemp("models") / "windowed", "gpt_oss")


@pytest.fixture(scope="session")
def sharded(stock):
    return shard_tools.shard(stock, stock.with_name("sharded"))


@pytest.fixture(scope="session")
def reference(stock):
    return tiny.resident(stock)
