import gc
import os
import random
from types import SimpleNamespace

import fake_hub
import pytest
import tiny
from click.testing import CliRunner
from huggingface_hub import constants

import shard_tools
from mlx_expert_pager.backends.cuda import CudaBackend
from mlx_expert_pager.engine import sampler
from mlx_expert_pager.memory import system
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.options import Options
from shard_tools.sources import hub_api

os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["MLX_ENABLE_TF32"] = "0"  # Or float32 on an NVIDIA GPU has only ten bits of precision.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    # Every load collects garbage, and would walk all that imports and reports have made each time.
    if len(gc.get_objects()) > 30_000:
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MEP_HOME", str(tmp_path / "home"))
    yield tmp_path / "home"
    gc.collect()  # Closes the models that the test dropped.


@pytest.fixture(autouse=True)
def same_dice(monkeypatch):
    """Or a reply without a seed would now and then end early, by chance."""
    monkeypatch.setattr(sampler, "secrets", SimpleNamespace(randbits=random.Random(0).getrandbits))


@pytest.fixture(params=["native", "python"])
def core(request, monkeypatch):
    """Runs a test with each of the pager's cores."""
    from mlx_expert_pager.paging import mode

    if request.param == "python":
        monkeypatch.setattr(mode, "choose", lambda *_: mode.Mode.PYTHON)
    return request.param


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
def roomy(tmp_path_factory):
    """113 MB of experts and a heavy KV cache, but little to compute."""
    from mlx_expert_pager.measure import shapes, synthetic

    heads = {"num_attention_heads": 2} if tiny.EXACT else {}
    config = shapes.SMALL | heads | {"num_experts": 256, "num_experts_per_tok": 2}
    folder = synthetic.write_checkpoint(config, tmp_path_factory.mktemp("models") / "roomy", 4)
    if not tiny.ON_CPU:  # Or its smallest budget would be refused, with no room for the compiler.
        plan = ModelSpec(folder, Options()).ledger().plan
        plan.costs.backend.compile_first(plan.shape.products, 10**12, 0)
    return folder


@pytest.fixture(scope="session")
def sharded(stock):
    return shard_tools.shard(stock, stock.with_name("sharded"))


@pytest.fixture(scope="session")
def reference(stock):
    return tiny.resident(stock)


@pytest.fixture
def steady(monkeypatch):
    """A system whose figures the test sets, since other tests' garbage would move the real ones."""

    class Steady(system.System):
        used, level = 10**8, system.Pressure.NORMAL

        def footprint(self):
            return self.used

        def array_bytes(self):
            return 0

        def pressure(self):
            return self.level

    monkeypatch.setattr(system, "this_system", Steady)
    monkeypatch.setattr(CudaBackend, "driver_bytes", 0)
    monkeypatch.setattr(CudaBackend, "compile_first", lambda *_: None)
    return Steady


@pytest.fixture
def cli():
    """Runs `mep`. With `fails`, it must end in one message that holds those words."""
    from mlx_expert_pager.cli.main import main

    def run(*args, fails=None, stdin=None):
        result = CliRunner().invoke(main, list(map(str, args)), stdin, catch_exceptions=False)
        assert (result.exit_code != 0) == bool(fails), result.output
        if fails:
            assert fails in result.stderr and result.stderr.count("Error:") == 1, result.stderr
        return result

    return run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback and an empty HF cache, for this process and those it starts."""
    server, cache = fake_hub.Hub(), tmp_path / "hf" / "hub"
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(cache.parent))
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.setenv("HF_TOKEN", fake_hub.TOKEN)
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_TOKEN_PATH": str(cache.parent / "token"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hub_api, "BACKOFF", 0.001)
    yield server
    gc.collect()
    server.close()
    assert not server.leaked, "the token went to another host"


@pytest.fixture
def script(monkeypatch):
    """Random weights say nothing useful, so this makes the model's next replies the given texts."""
    from mlx_expert_pager.engine.scheduler import Scheduler

    texts, commit = [], Scheduler._commit_decode

    def scripted(self, step, logits):
        if not texts:
            return commit(self, step, logits)
        (sequence,) = step.sequences
        assert self._runtime.runner.confirm([logits])
        sequence.cache.extend(sequence.uncached)
        self._batch.deliver(sequence, [*tiny.encode(texts.pop(0)), tiny.VOCABULARY - 1])

    monkeypatch.setattr(Scheduler, "_commit_decode", scripted)
    return texts
