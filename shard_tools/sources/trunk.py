"""Reading the trunk into arrays: each byte once, checked on the way."""

from collections.abc import Callable, Collection

import mlx.core as mx

from .. import report
from ..formats.arrays import filled
from ..formats.catalog import Blob, Catalog


def read_trunk(
    catalog: Catalog, read: Callable[[Blob, list[memoryview]], object], but: Collection[str] = ()
) -> dict[str, mx.array]:
    """The tensors named in `but` are checked like the rest, and not kept."""
    blocks = iter(catalog.trunk_blocks)
    buffer = memoryview(bytearray(max(block.nbytes for block in catalog.trunk_blocks)))
    unread, skip = buffer[:0], catalog.trunk_padding

    def fill(view: memoryview) -> None:
        nonlocal unread, skip
        while view:
            if not unread:
                block = next(blocks)
                read(block, [buffer[: block.nbytes]])
                unread, skip = buffer[skip : block.nbytes], max(0, skip - block.nbytes)
            count = min(len(view), len(unread))
            view[:count] = unread[:count]
            view, unread = view[count:], unread[count:]

    weights, done = {}, 0
    for spec in catalog.trunk:
        if spec.name in but:
            discarded = memoryview(bytearray(2**20))
            for start in range(0, spec.nbytes, len(discarded)):
                fill(discarded[: spec.nbytes - start])
        else:
            weights[spec.name] = filled(spec, fill)
        done += spec.nbytes
        report.progress("Loading the trunk", done, catalog.trunk_bytes, "bytes")
    return weights
