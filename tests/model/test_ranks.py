"""Several ranks on loopback, each a process of its own."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import lora
import mlx.core as mx
import numpy as np
import openai
import pytest
import tiny

import mlx_expert_pager as mep
from mlx_expert_pager.model.ranks import connections
from mlx_expert_pager.model.ranks.share import contents, owners, share_of
from shard_tools.formats.catalog import Catalog, Layer
from shard_tools.sources.checkpoint import Checkpoint

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MEP = ["-m", "mlx_expert_pager"]
PIPES = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
PROMPT = "The quick brown fox jumps over the lazy dog."


@pytest.fixture
def reserve():
    """Keeps a port from every other test, by a socket that never listens. A rank can still bind it,
    since it sets the same option."""

    def bind(port=0):
        held = stack.enter_context(socket.socket())
        held.bind(("127.0.0.1", port))  # First, so that the port is shared with nobody yet.
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return held.getsockname()[1]

    with ExitStack() as stack:
        yield bind


@pytest.fixture
def launch(tmp_path, reserve):
    """Starts Python with each list of arguments as a rank, as mlx.launch would."""

    def start(*commands):
        hosts = [[f"127.0.0.1:{reserve()}"] for _ in commands]
        (tmp_path / "hosts.json").write_text(json.dumps(hosts))
        for rank, command in enumerate(commands):
            own = {
                "MLX_HOSTFILE": str(tmp_path / "hosts.json"),
                "MLX_RANK": str(rank),
                "MEP_HOME": str(tmp_path / f"rank{rank}"),
            }
            arguments = [sys.executable, *map(str, command)]
            started.append(subprocess.Popen(arguments, env=os.environ | own, text=True, **PIPES))
        return started[-len(commands) :]

    started = []
    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def mlx_launch(reserve):
    """Starts `mep` on two ranks with MLX's own launcher."""

    def start(*arguments):
        port = None
        while not port:
            with suppress(OSError, OverflowError):
                port = reserve(reserve() + 1) - 1  # It takes two in a row.
        launcher = [Path(sys.executable).with_name("mlx.launch"), "--backend", "ring", "-n", 2]
        command = [*launcher, "-p", port, "--", sys.executable, *MEP, *arguments, "--distributed"]
        command = list(map(str, command))
        started.append(subprocess.Popen(command, text=True, start_new_session=True, **PIPES))
        return started[-1]

    started = []
    yield start
    for process in started:
        with process, suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def last_words(process, code):
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == code and "Traceback" not in errors, errors
    return errors.splitlines()[-1]


def test_four_ranks_give_one_processs_tokens_and_fetch_a_quarter_each(launch, hub, sharded, cli):
    options = ["--resident", 0.25, "--max-tokens", 12, "--policy", "lru", "--json"]
    command = [*MEP, "run", hub.add("org/model", sharded), PROMPT, *options, "--on-demand"]
    first, *others = launch(*[[*command, "--distributed", "--resident", 0.5]] * 4)
    reply = json.loads(first.communicate(timeout=300)[0])
    alone = json.loads(cli("run", sharded, PROMPT, *options).stdout)
    assert reply["tokens"] == alone["tokens"] and len(alone["tokens"]) == 12
    quarter = Checkpoint(sharded).catalog.expert_bytes / 4
    assert quarter / 2 < reply["bytes_fetched"] <= quarter
    assert 0 < reply["bytes_read"] < alone["bytes_read"] / 2
    for other in others:
        fetched = re.search(r"fetched ([\d.]+) kB", last_words(other, 0))[1]
        assert quarter / 2 < 1000 * float(fetched) <= 1.01 * quarter  # No trunk either.


@pytest.mark.clients  # The launcher spins, which makes this slow.
def test_mlx_launch_starts_a_chat_on_rank_0(mlx_launch, sharded, cli):
    chat, lines = ["chat", sharded, "--resident", 0.5, "--max-tokens", 6], "Hi\nMore\n/exit\n"
    said, notes = mlx_launch(*chat, "--temp", 0).communicate(lines, timeout=300)
    assert said == cli(*chat, "--temp", 0, stdin=lines).stdout and said.strip()
    assert "Rank 1: read" in notes and "WARN" not in notes, notes


@pytest.mark.real_model
def test_mlx_launch_runs_and_serves_granite(mlx_launch, cli):
    model = [
        os.environ.get("MEP_GRANITE_SHARDS", GRANITE),
        "--bits",
        4,
        "--resident",
        0.5,
        "--threads",
        1,
    ]
    run = ["run", model[0], PROMPT, *model[1:], "--max-tokens", 12, "--json"]
    alone = json.loads(cli(*run).stdout)
    assert json.loads(mlx_launch(*run).communicate(timeout=600)[0])["tokens"] == alone["tokens"]
    ask = client_of(mlx_launch("serve", *model, "--port", 0))
    assert ask(max_tokens=12).choices[0].message.content == alone["text"]


def client_of(server):
    address = next(found for line in server.stderr if (found := re.search(r"http\S+\d", line)))[0]
    client = openai.OpenAI(base_url=f"{address}/v1", api_key="k", max_retries=0, timeout=120)
    messages = [{"role": "user", "content": PROMPT}]
    return partial(client.chat.completions.create, model="m", messages=messages, temperature=0)


SAVE_LOGITS = """
import sys, mlx.core as mx, mlx_expert_pager as mep
folder, adapter, out, chunk = sys.argv[1:]
model, _ = mep.load(
    folder, resident=0.5, adapters={"a": adapter}, prefill_chunk=int(chunk), distributed=True,
    kernels="mlx",
)
ids, cache = mx.arange(44)[None], model.make_cache()
logits = [model(ids[:, a:b], cache=cache) for a, b in [(0, 40), (40, 41), (41, 42), (42, 44)]]
mx.save(out, mx.concatenate(logits, axis=1).astype(mx.float32))
print(mep.model.forward.runtime_of(model).plan.chunk)
try:
    mep.load(folder, resident=0.5, distributed=True)
except mep.PagerError as error:
    print(error)
"""


def test_three_ranks_give_mlx_lms_logits_with_an_adapter(launch, windowed, tmp_path):
    adapter, copy = lora.make(tmp_path / "a", windowed), shutil.copytree(windowed, tmp_path / "b")
    rest = adapter, tmp_path / "logits.npy"
    first, *others = launch(
        *(["-c", SAVE_LOGITS, f, *rest, n] for f, n in [(windowed, 512), (copy, 64), (copy, 128)])
    )
    chunk, second_load = first.communicate(timeout=300)[0].splitlines()
    assert chunk == "64"  # What the narrowest has room for.
    assert "one model for each launch" in second_load
    assert [other.communicate(timeout=60)[0] for other in others] == ["", ""]
    assert [other.returncode for other in others] == [0, 0]
    reference, ids = lora.resident(windowed, adapter), mx.arange(44)[None]
    cache, spans = reference.make_cache(), [(0, 40), (40, 41), (41, 42), (42, 44)]
    wanted = mx.concatenate([reference(ids[:, a:b], cache=cache) for a, b in spans], axis=1)
    tiny.assert_close(mx.load(str(rest[1])), wanted.astype(mx.float32))


def test_a_server_outlives_a_followers_error_and_reports_its_death(launch, sharded, tmp_path):
    copy = shutil.copytree(sharded, tmp_path / "copy")
    options = ["--port", 0, "--resident", 0.25, "--distributed"]
    first, second = launch(*([*MEP, "serve", folder, *options] for folder in (sharded, copy)))
    ask = client_of(first)
    (copy / "experts" / "2").rename(copy / "away")
    with pytest.raises(openai.APIError, match=r"Rank 1 failed\. Can't read"):
        ask(max_tokens=6)
    (copy / "away").rename(copy / "experts" / "2")
    with ask(stream=True) as abandoned:
        next(chunk for chunk in abandoned if chunk.choices[0].delta.content)
    with mep.Session(sharded, resident=0.25) as alone:
        assert ask(max_tokens=6).choices[0].message.content == alone.chat(PROMPT, max_tokens=6).text
    with pytest.raises(openai.APIError, match="Rank 1 has stopped"):
        for _ in ask(stream=True):
            second.kill()
    with pytest.raises(openai.APIError, match="Rank 1 has stopped"):
        ask(max_tokens=6)


def test_ranks_with_different_models_are_refused(launch, stock, tmp_path):
    other = tiny.make(tmp_path / "other", num_experts=16, seed=1)
    for rank in launch(
        *([*MEP, "run", folder, "hi", "--distributed"] for folder in (stock, other))
    ):
        assert "Rank 1 has a different model from rank 0" in last_words(rank, 1)


def test_a_follower_says_that_rank_0_never_started(launch, stock):
    command = [*MEP, "run", stock, "hi", "--distributed"]
    second = launch([*command, "--temp", -1], command)[1]
    assert "Rank 0 stopped before" in last_words(second, 1)


PASS_ROUND = """
import mlx.core as mx
from mlx_expert_pager.model.ranks import ring as rings
rings.BEAT_SECONDS = 0.6
ring = rings.join()
try:
    while True:
        if not ring.rank:
            ring.send({}, {"more than a socket holds": mx.zeros(2**23)})
        message = ring.receive()
        print("round", flush=True)
        if ring.rank:
            ring.send(*message)
except rings.Ended as error:
    raise SystemExit(str(error))
"""


@pytest.mark.parametrize(
    ("fate", "why"), [(signal.SIGKILL, "has stopped"), (signal.SIGSTOP, "has been silent")]
)
def test_every_rank_names_the_one_that_is_lost(fate, why, launch):
    ranks = launch(*[["-c", PASS_ROUND]] * 3)
    assert ranks[0].stdout.readline() == "round\n"
    ranks.pop(2).send_signal(fate)
    began = time.monotonic()
    for rank in ranks:
        assert f"Rank 2 {why}" in last_words(rank, 1)
    assert time.monotonic() - began < 60


IDLE = """
import logging, sys
from mlx_expert_pager.model.ranks import ring as rings
logging.basicConfig()
rings.BEAT_SECONDS = 0.3
print(rings.join().rank, flush=True)
sys.stdin.read()
"""


def test_an_idle_rank_says_that_another_is_lost(launch):
    first, second = launch(*[["-c", IDLE]] * 2)
    assert first.stdout.readline() == "0\n"
    second.kill()
    assert any("Rank 1 has stopped" in line for line in first.stderr)


def test_a_rank_takes_only_its_neighbour_and_gives_up_without_one(reserve, tmp_path, monkeypatch):
    port, neighbour = reserve(), socket.create_server(("127.0.0.1", 0))
    hosts = [[f"127.0.0.1:{each}"] for each in (port, neighbour.getsockname()[1])]
    (tmp_path / "hosts.json").write_text(json.dumps(hosts))
    monkeypatch.setenv("MLX_HOSTFILE", str(tmp_path / "hosts.json"))
    monkeypatch.setenv("MLX_RANK", "0")
    with neighbour, ThreadPoolExecutor(1) as pool:
        joining = pool.submit(connections.connect)
        with neighbour.accept()[0]:
            calls = [("127.0.0.1", b"GET / HTTP/1.1\n"), ("127.0.0.1", b"mep rank 1\nfirst")]
            if sys.platform == "linux":  # A Mac's loopback has one address.
                calls.insert(0, ("127.0.0.2", b"mep rank 1\nother"))
            for host, words in calls:
                with socket.create_connection(("127.0.0.1", port), 5, (host, 0)) as caller:
                    caller.sendall(words)
            with joining.result(30).left as left, joining.result().right:
                assert left.recv(9) == b"first"
    monkeypatch.setattr(connections, "JOIN_SECONDS", 0.2)
    with pytest.raises(mep.PagerError, match="Rank 0 can't reach the others"):
        connections.connect()


def test_a_copy_is_the_same_model_and_one_changed_tensor_is_another(stock, tmp_path):
    copy = shutil.copytree(stock, tmp_path / "copy", copy_function=shutil.copyfile)
    assert contents(Checkpoint(copy)) == contents(Checkpoint(stock))
    tensor = Checkpoint(copy).tensors["model.norm.weight"]
    with (copy / tensor.file).open("r+b") as file:
        file.seek(tensor.offset)
        file.write(bytes(tensor.spec.nbytes))
    assert contents(Checkpoint(copy)) != contents(Checkpoint(stock))


def test_a_baked_builds_experts_are_dealt_evenly(stock):
    whole, baked = Checkpoint(stock).catalog, Catalog()
    layout = whole.layers[0].layout
    baked.layers = [Layer(str(n), [layout, None] * 5) for n in range(4)]
    assert np.bincount(owners(baked, 2).ravel() + 1).tolist() == [20, 10, 10]
    with pytest.raises(mep.PagerError, match="5 experts, too few for 6 ranks"):
        owners(baked, 6)
    assert whole.trunk_bytes and whole.expert_bytes == 4 * share_of(whole, 1, 4).expert_bytes
    assert [share_of(whole, rank, 2).trunk_bytes for rank in (0, 1)] == [whole.trunk_bytes, 0]


def test_what_cannot_be_distributed_is_refused(stock, cli):
    cli("run", stock, "hi", "--distributed", fails="mlx.launch")
    cli("chat", "--distributed", fails="Name the model")
    with pytest.raises(mep.PagerError, match="one_graph can't be on"):
        mep.Session(stock, distributed=True, one_graph="on")
