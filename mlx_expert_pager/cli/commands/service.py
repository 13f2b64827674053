"""service."""

import click

from shard_tools import report

from ...errors import UsageError


@click.group()
def service() -> None:
    """Start the server at login. It serves every local model, as the settings file says."""


@service.command()
@click.option("--print", "only_print", is_flag=True, help="Show the file, and install nothing.")
def install(only_print: bool) -> None:
    """Start the server now, and at every login. Repeat it after an upgrade."""
    from ...settings import Settings, settings_path
    from .. import login
    from ..remote import Server

    Settings.read()  # A mistake is said here, and not in a log.
    manager = login.manager()
    if only_print:
        shown = {k: "..." if k == "MEP_API_KEY" else v for k, v in login.environment().items()}
        return click.echo(manager.text(shown), nl=False)
    if not manager.path.exists() and (running := Server.find()):
        raise UsageError(f"A server is running at {running.url}. End it, and run this again.")
    login.install(manager)
    click.echo(f"The server starts now, and at every login, by {manager.path}.")
    report.inform(f"Its settings are in {settings_path()}, and its log is {manager.log}.")


@service.command()
def remove() -> None:
    """Stop that server, and no longer start it at login."""
    from .. import login

    if not (manager := login.manager()).path.exists():
        return click.echo("The service is not installed.")
    manager.stop()
    manager.path.unlink()
    click.echo("The server is stopped, and no longer starts at login.")
