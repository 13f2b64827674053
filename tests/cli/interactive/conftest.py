import threading
from concurrent.futures import Future

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from scripted_fixtures import *  # noqa: F403

from mlx_expert_pager.cli.interactive import keyboard
from mlx_expert_pager.cli.main import main


@pytest.fixture
def at_a_terminal(monkeypatch):
    """Runs a chat in this process. `typist` is given a function that presses keys."""
    monkeypatch.setattr(keyboard, "at_a_terminal", lambda: True)

    def run(typist, *args):
        def type_and_leave():
            try:
                done.set_result(typist(terminal.send_text))
            except BaseException as error:
                done.set_exception(error)
            terminal.send_text("\x15/bye\r")

        with create_pipe_input() as terminal, create_app_session(terminal, DummyOutput()):
            done = Future()
            threading.Thread(target=type_and_leave).start()
            main(["chat", *map(str, args)], standalone_mode=False)
        done.result()

    return run
