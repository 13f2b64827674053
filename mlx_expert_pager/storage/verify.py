"""Checking every part of a model that is on this machine."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from shard_tools import report
from shard_tools.formats.catalog import Blob
from shard_tools.formats.manifest import Manifest

from .store import Store


@dataclass
class Findings:
    checked: int = 0
    remote: int = 0
    damaged: list[str] = field(default_factory=list)


def verify(store: Store, folder: Path) -> Findings:
    """A damaged entry of the fetched store is dropped, so that it is fetched again."""
    catalog, findings = store.catalog, Findings()
    if isinstance(catalog, Manifest):
        changed = catalog.changed_companions(folder)
        findings.damaged += [f"changed or missing: {folder / name}" for name in changed]
    parts = [("the trunk", block) for block in catalog.trunk_blocks]
    if isinstance(catalog, Manifest):
        parts += [("the vision tower", blob) for blob in catalog.tower.values()]
    parts += [(f"layer {n}, expert {e}", catalog.expert(n, e)) for n, e in catalog.experts()]

    def check(blob: Blob) -> str | None:
        """None if it is not on this machine, and empty if it is sound."""
        return (store.damage(blob) or "") if store.is_local(blob) else None

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(check, [blob for _, blob in parts])
        try:
            for done, ((name, _), problem) in enumerate(zip(parts, results), 1):
                report.progress("Verifying", done, len(parts))
                if name.startswith("layer"):
                    findings.remote += problem is None
                    findings.checked += problem is not None
                if problem:
                    findings.damaged.append(f"{name}: {problem}")
        finally:
            pool.shutdown(cancel_futures=True)
    return findings
