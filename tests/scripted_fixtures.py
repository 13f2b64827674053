import functools
import gc
from contextlib import ExitStack

import dialects
import pytest
from scripted import Script
from serving import serving

_servers, _open = {}, ExitStack()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Nothing here drops a model, so there is no garbage to collect after each test."""
    monkeypatch.setenv("MEP_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny model, by its template's name."""
    return functools.cache(lambda name: dialects.make(tmp_path_factory.mktemp("t") / name, name))


@pytest.fixture
def server(model):
    """Its server, by the same name. It runs on for as long as this folder's tests do."""
    used = set()

    def running(name):
        used.add(name)
        if name not in _servers:
            _servers[name] = _open.enter_context(serving(model(name)))
        return _servers[name]

    yield running
    for name in used & _servers.keys():
        # A request is logged after it is answered, and its line must not fall into the next test.
        _servers[name].request("GET", "/health")


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    if nextitem is None or nextitem.path.parent != item.path.parent:
        pytest_sessionfinish()
        gc.collect()


def pytest_sessionfinish():
    _servers.clear()
    _open.close()


@pytest.fixture
def script(monkeypatch):
    return Script(monkeypatch)


@pytest.fixture
def say(script):
    """Adds a reply to the script, as the model with this template would write it."""

    def add(name, *parts, **named):
        write = dialects.DIALECTS[name].write
        script.replies.append(lambda prompt: write(prompt, *parts, **named))

    return add
