"""Checking every part of a model that is on this machine."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from shard_tools import report
from shard_tools.errors import Damaged
from shard_tools.formats.catalog import Blob
from shard_tools.formats.manifest import Manifest

from .store import Store


@dataclass
class Findings:
    checked: int = 0
    remote: int = 0
    damaged: list[str] = field(default_factory=list)


def verify(store: Store) -> Findings:
    """A damaged entry of the fetched store is dropped, so that it is fetched again."""
    catalog, findings = store.catalog, Findings()
    if isinstance(catalog, Manifest):
        changed = catalog.changed_companions(store.source.folder)
        findings.damaged += [
            f"changed or missing: {store.source.folder / name}" for name in changed
        ]
    parts = [("the trunk", block) for block in catalog.trunk_blocks]
    parts += [(f"layer {n}, expert {e}", catalog.expert(n, e)) for n, e in catalog.experts()]

    def check(blob: Blob) -> str | None:
        if not store.is_local(blob):
            return None
        views = [memoryview(bytearray(blob.nbytes))]
        if not store.files.has(blob):
            sound = store.fetched.read(store.entry(blob), views, check=True)
            return "" if sound else f"the fetched copy of {blob.extents[0].file}, now removed"
        try:
            store.files.read(blob, views)
        except Damaged:
            return store.files.path(blob.extents[0].file)
        return ""

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(check, [blob for _, blob in parts])
        try:
            for done, ((name, _), problem) in enumerate(zip(parts, results), 1):
                report.progress("Verifying", done, len(parts))
                if name != "the trunk":
                    findings.remote += problem is None
                    findings.checked += problem is not None
                if problem:
                    findings.damaged.append(f"{name}: {problem}")
        finally:
            pool.shutdown(cancel_futures=True)
    return findings
