"""A server on loopback, in this process."""

import http.client
import json
import threading
from contextlib import closing, contextmanager

import mlx_expert_pager as mep
from mlx_expert_pager.server.app import Server
from mlx_expert_pager.server.listener import listen, make_server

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
        self.app, self.session, self.port = app, app.session, port
        self.url = f"http://127.0.0.1:{port}"

    def request(self, method, path, body=None, **headers):
        """Its status, its headers and its text."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as link:
            data = json.dumps(body) if isinstance(body, dict) else body
            link.request(method, path, data, headers)
            response = link.getresponse()
            return response.status, response.headers, response.read().decode()

    def post(self, route, status=200, **body):
        """The answer's JSON, or that of each of its events."""
        got, _, text = self.request("POST", f"/v1/{route}", body)
        assert got == status, text
        if not text.startswith(("data:", "event:")):
            return json.loads(text)
        return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


@contextmanager
def serving(folder, loading=(), **settings):
    loading = {
        "resident": 1,
        "learn": False,
        "speculation": "off",
        "threads": 1,
        "context": 4096,
        **dict(loading),
    }
    with listen("127.0.0.1", 0, None) as socket, mep.Session(folder, **loading) as session:
        server = make_server(app := Server(session, **settings))
        thread = threading.Thread(target=server.run, args=([socket],))
        thread.start()
        try:
            yield Served(app, socket.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()
