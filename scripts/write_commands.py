"""Write docs/commands.md from the commands' own help."""

from pathlib import Path

import click

from mlx_expert_pager.cli.main import main as mep
from shard_tools.files import write_bytes


def sections(command: click.Command, name: str, parent: click.Context | None) -> list[str]:
    context = click.Context(command, parent, name, terminal_width=100, **command.context_settings)
    found = [f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"]
    for child_name, child in getattr(command, "commands", {}).items():
        found += sections(child, child_name, context)
    return found


def render() -> str:
    head = "# Commands\n\nGenerated from `--help` by `scripts/write_commands.py`.\n"
    return "\n".join([head, *sections(mep, "mep", None)])


if __name__ == "__main__":
    write_bytes(Path(__file__).parent.parent / "docs" / "commands.md", render().encode())
