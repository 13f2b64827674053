import threading
import time
from contextlib import contextmanager


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def occupied(session):
    """Requests wait their turn meanwhile."""
    begun, gate = threading.Event(), threading.Event()
    thread = threading.Thread(target=session.engine.run, args=(lambda: (begun.set(), gate.wait()),))
    thread.start()
    begun.wait()
    try:
        yield
    finally:
        gate.set()
        thread.join()
