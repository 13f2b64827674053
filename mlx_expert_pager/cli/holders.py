"""Which running servers use files that are about to be deleted."""

from ..errors import UsageError
from ..local_models import stored_names
from ..server.discovery import all_running
from ..storage.inventory import Item
from .remote import Server


def holders(items: list[Item]) -> list[tuple[Server, str]]:
    """Each server that must first unload a model, with its name. It fails if one never would."""
    # A server does without prompts that are deleted, and has read what was learned.
    files = [item for item in items if item.kind != "prompts" and not item.learned]
    found = []
    for server in map(Server.of, all_running()) if files else ():
        loaded = [model["name"] for model in server.loaded()]
        for entry in server.models():
            names = stored_names(entry["mep"]["source"])
            if not any(item.belongs_to(names) for item in files):
                continue
            if entry["mep"]["pinned"]:
                raise UsageError(
                    f"The server at {server.url} was started for {entry['id']}, and needs its "
                    "files. End that server first."
                )
            if entry["id"] in loaded:
                found.append((server, entry["id"]))
    return found
