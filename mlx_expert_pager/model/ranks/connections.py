"""Connecting this rank to its two neighbours, at the addresses that `mlx.launch` hands out."""

import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shard_tools import report

from ...errors import PagerError, UsageError

JOIN_SECONDS = 60.0  # How long a rank waits for its neighbours to start.
Address = tuple[str, int]


class Neighbours(NamedTuple):
    rank: int
    size: int
    left: socket.socket  # From the rank before this one.
    right: socket.socket  # To the rank after it.


def connect() -> Neighbours:
    rank, addresses = _launch_settings()
    size, deadline = len(addresses), time.monotonic() + JOIN_SECONDS
    own, before = addresses[rank][0], (rank - 1) % size
    report.inform(f"Rank {rank} of {size} is waiting for the others.")
    try:
        family = socket.AF_INET6 if ":" in own else socket.AF_INET
        with socket.create_server(addresses[rank], family=family) as server:
            right = _call(own, addresses[(rank + 1) % size], _hello(rank), deadline)
            left = _accept(server, addresses[before][0], _hello(before), deadline)
    except OSError as error:
        raise PagerError(
            f"Rank {rank} can't reach the others ({error.strerror or error}). Check that all of "
            "them have started, that their ports are free, and that no firewall blocks them."
        ) from error
    for connection in (left, right):
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Neighbours(rank, size, left, right)


def _launch_settings() -> tuple[int, list[Address]]:
    """This rank's number, and the first address of every rank."""
    try:
        rank, hosts = int(os.environ["MLX_RANK"]), Path(os.environ["MLX_HOSTFILE"]).read_bytes()
        pairs = (host[0].rsplit(":", 1) for host in json.loads(hosts))
        addresses = [(ip, int(port)) for ip, port in pairs]
        if not 0 <= rank < len(addresses) > 1:
            raise ValueError
    except (LookupError, OSError, ValueError, TypeError, AttributeError) as error:
        raise UsageError(
            "--distributed finds no other ranks. Start it with `mlx.launch --backend ring`, on "
            "two or more hosts."
        ) from error
    return rank, addresses


def _hello(rank: int) -> bytes:
    return f"mep rank {rank}\n".encode()


def _time_left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.01)


def _call(own: str, address: Address, hello: bytes, deadline: float) -> socket.socket:
    while True:
        try:
            connection = socket.create_connection(address, _time_left(deadline), (own, 0))
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
        else:
            connection.sendall(hello)
            return connection


def _accept(server: socket.socket, host: str, hello: bytes, deadline: float) -> socket.socket:
    """The first caller from `host` that says `hello`. Any other is hung up on."""
    known = {found[4][0] for found in socket.getaddrinfo(host, None)}
    while True:
        server.settimeout(_time_left(deadline))
        connection, caller = server.accept()
        connection.settimeout(5)
        with suppress(OSError), connection.makefile("rb", buffering=0) as stream:
            if caller[0] in known and stream.readline(len(hello)) == hello:
                return connection
        connection.close()
