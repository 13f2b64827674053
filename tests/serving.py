"""A server on loopback, in this process."""

import http.client
import json
import subprocess
import sys
from contextlib import closing, contextmanager

from waiting import wait_until

from mlx_expert_pager.server import listener
from mlx_expert_pager.server.app import MAX_QUEUE, Server
from mlx_expert_pager.server.discovery import find_running
from mlx_expert_pager.server.models import Models
from mlx_expert_pager.settings import ModelSettings

HI = [{"role": "user", "content": "Hi"}]


def send(served, body=None, path="/v1/chat/completions", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", served.port, timeout=120)
    data = body if body is None or isinstance(body, bytes) else json.dumps(body)
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def ask(*args, **kwargs):
    response = send(*args, **kwargs).getresponse()
    return response.status, response.read().decode()


class Served:
    def __init__(self, app, port):
        self.app, self.port = app, port
        self.url = f"http://127.0.0.1:{port}"

    @property
    def session(self):
        return self.app.models.loaded.session

    def request(self, method, path, body=None, **headers):
        """Its status, its headers and its text."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as link:
            data = json.dumps(body) if isinstance(body, dict) else body
            link.request(method, path, data, headers)
            response = link.getresponse()
            return response.status, response.headers, response.read().decode()

    def post(self, route, status=200, **body):
        """The answer's JSON, or that of each of its events."""
        got, _, text = self.request("POST", route if route[0] == "/" else f"/v1/{route}", body)
        assert got == status, text
        if not text.startswith(("data:", "event:")):
            return json.loads(text)
        return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


class Process:
    """A server in a process of its own, from Python's arguments."""

    def __init__(self, *command, **more):
        self.process = subprocess.Popen([sys.executable, *map(str, command)], **more)

    def __enter__(self):
        wait_until(lambda: find_running() or self.process.poll() is not None)
        self.running = find_running()
        self.port = int(self.running.url.rpartition(":")[2])
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.communicate()


LOADING = {"resident": 1, "learn": False, "speculation": "off", "threads": 1, "context": 4096}


@contextmanager
def serving(folder, loading=(), defaults=(), idle=0, **more):
    """As `mep serve FOLDER`."""
    settings = ModelSettings(str(folder), str(folder), LOADING | dict(loading), dict(defaults))
    with running(Models.only(settings, idle), **more) as served:
        yield served


@contextmanager
def running(models, access=None, queue=MAX_QUEUE):
    app = Server(models, access, queue)
    with listener.listen("127.0.0.1", 0, False) as bound, listener.running(app, bound):
        yield Served(app, bound.getsockname()[1])
