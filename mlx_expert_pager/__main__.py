"""The `mep` command."""

import signal


def run() -> None:
    # Until a command has begun there is nothing to save, so Ctrl-C may end the process outright.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from .cli.main import main

    main(prog_name="mep")


if __name__ == "__main__":
    run()
