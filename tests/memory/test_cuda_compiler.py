"""On an NVIDIA GPU, kernels are compiled before the slots are filled, or the load is refused."""

import subprocess

import pytest

import mlx_expert_pager as mep
from mlx_expert_pager.backends import Backend, cuda_compiler
from mlx_expert_pager.backends.cuda import CudaBackend
from mlx_expert_pager.model import runtime

COMPILE_FIRST = CudaBackend.compile_first


@pytest.fixture
def events(steady, tmp_path, monkeypatch):
    """Any backend then compiles as CUDA's does, with an empty cache of kernels."""
    found, start = [], runtime.Runtime.__init__
    for backend in (Backend, CudaBackend):
        monkeypatch.setattr(backend, "compile_first", COMPILE_FIRST)
        monkeypatch.setattr(backend, "compiler_bytes", 2 * 10**9)
    monkeypatch.setattr(runtime.Runtime, "__init__", lambda *a: found.append("slots") or start(*a))
    monkeypatch.setattr(cuda_compiler, "_receipt", lambda product: tmp_path / str(hash(product)))
    return found


def test_a_budget_without_room_for_the_compiler_is_refused_until_it_has_run(
    stock, events, monkeypatch
):
    run = subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: events.append("compile") or run(*a, **k))
    with pytest.raises(mep.BudgetError, match=r"compile .* once with --budget 2\.1") as refusal:
        mep.load(stock, "1GB", context=64)
    assert not events
    mep.load(stock, refusal.value.min_budget_bytes, context=64)
    assert events[-1] == "slots" and set(events[:-1]) == {"compile"}
    events.clear()
    mep.load(stock, "1GB", context=64)
    assert events == ["slots"]


@pytest.mark.parametrize("options", [{"budget": "3GB"}, {"resident": 0.5}])
def test_nothing_is_compiled_first_where_there_is_room_later(options, stock, events, monkeypatch):
    monkeypatch.setattr(cuda_compiler, "compile_first", None)
    mep.load(stock, context=64, **options)
    assert events == ["slots"]


def test_a_compiler_that_fails_is_one_message(stock, events, monkeypatch):
    failed = subprocess.CompletedProcess([], 1, "", "Traceback\nRuntimeError: no nvrtc\n")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: failed)
    with pytest.raises(mep.PagerError, match=r"could not compile .*no nvrtc"):
        mep.load(stock, "2.15GB", context=64)
    assert not events
