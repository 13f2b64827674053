"""The real command, when its stderr or its disk is stuck."""

import json
import os
import signal
import subprocess

import pytest
from serving import HI, Process, ask, send
from waiting import wait_until

from mlx_expert_pager.server.discovery import find_running

# Every read of an expert takes ten minutes.
HANGS = """
from mlx_expert_pager.__main__ import run
from mlx_expert_pager.model import runtime, spec
from mlx_expert_pager.storage.store import Throttle
store, runtime.STALL_SECONDS = spec.ModelSpec.store, 0.2
spec.ModelSpec.store = lambda self, _=None: store(self, Throttle(1e12, 600))
run()
"""


@pytest.mark.parametrize(("stop", "status"), [("SIGTERM", 0), ("SIGHUP", 129), ("SIGINT", 130)])
def test_with_a_full_stderr_it_answers_and_a_signal_ends_replies(stop, status, stock, home):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    os.write(writing, bytes(2**20))
    os.set_blocking(writing, True)
    command = ["-m", "mlx_expert_pager", "serve", stock, "--port", 0, "--resident", 0.25]
    with Process(*command, "--idle", 0.01, "--api-key", "k", stderr=writing) as server:
        own = {"Authorization": f"Bearer {server.running.api_key}"}
        (record,) = home.glob("data/servers/*.json")
        assert record.stat().st_mode & 0o777 == 0o600 and ask(server, path="/api/ps")[0] == 401
        shaped = {"messages": HI, "max_tokens": 2, "response_format": {"type": "json_object"}}
        assert ask(server, shaped, **own)[0] == 200
        wait_until(lambda: not json.loads(ask(server, path="/api/ps", **own)[1])["models"])

        endless = {"messages": HI, "temperature": 0}
        streamed = send(server, endless | {"stream": True}, **own).getresponse()
        streamed.readline()
        waiting = send(server, endless, **own)
        wait_until(lambda: "mep_active_requests 2" in ask(server, path="/metrics", **own)[1])
        server.process.send_signal(getattr(signal, stop))
        last = streamed.read().decode().strip().splitlines()[-1]
        assert "shutting down" in json.loads(last.removeprefix("data: "))["error"]["message"]
        answer = waiting.getresponse()
        assert answer.status == 503 and "shutting down" in answer.read().decode()
        assert server.process.wait(60) == status and not record.exists()
    os.close(reading), os.close(writing)


def test_a_read_that_hangs_fails_health_and_sigterm_still_ends_it(stock):
    command = ["-c", HANGS, "serve", stock, "--port", 0, "--resident", 0.25, "--policy", "lru"]
    with Process(*command, stderr=subprocess.PIPE, text=True) as server:
        assert ask(server, path="/health")[0] == 200
        waiting = send(server, {"messages": HI})
        wait_until(lambda: ask(server, path="/health")[0] == 503)
        assert "Check its disk" in ask(server, path="/health")[1]
        behind = send(server, {"messages": [{"role": "user", "content": "word " * 1000}]})
        wait_until(lambda: "mep_active_requests 2" in ask(server, path="/metrics")[1])
        server.process.terminate()
        assert waiting.getresponse().status == behind.getresponse().status == 503
        assert server.process.wait(20) == 1
        log = server.process.stderr.read()
        assert "exits without waiting" in log and "Traceback" not in log
        assert find_running() is None  # Its record is still there, and no longer locked.
