"""The `mep` command."""

import signal
import sys


def run() -> None:
    # Until a command has begun there is nothing to save, so Ctrl-C may end the process outright.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Where torch is installed, transformers imports it with its tokenizers. That takes 170 MB of
    # the budget and seconds of the start, for nothing. This entry makes it look absent.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    from .cli.main import main

    main(prog_name="mep")


if __name__ == "__main__":
    run()
