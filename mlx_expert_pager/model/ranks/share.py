"""Which rank owns each expert, and whether the ranks hold the same model."""

import copy
import os

import numpy as np

from shard_tools.files import checksum, fingerprint
from shard_tools.formats.catalog import Catalog, Layer
from shard_tools.sources.checkpoint import Checkpoint

from ...errors import UsageError

SAMPLES = 4  # Pages of each tensor.


def owners(catalog: Catalog, ranks: int) -> np.ndarray:
    """`[layers, experts]`, with -1 where a build left one out. Experts are dealt out like cards,
    so that a layer's reads spread over the disks and each rank needs only the manifest to know."""
    table, dealt = np.full(catalog.shape, -1), 0
    for row, layer in zip(table, catalog.layers):
        present = [expert for expert, layout in enumerate(layer.layouts) if layout]
        if len(present) < ranks:
            raise UsageError(
                f"A layer of this model has {len(present)} experts, too few for {ranks} ranks."
            )
        row[present] = np.arange(dealt, dealt := dealt + len(present)) % ranks
    return table


def share_of(catalog: Catalog, rank: int, ranks: int) -> Catalog:
    """Without the other ranks' experts, and for a follower without the trunk."""
    share = copy.copy(catalog)
    share.layers = [
        Layer(layer.path, [x if owner == rank else None for x, owner in zip(layer.layouts, row)])
        for layer, row in zip(catalog.layers, owners(catalog, ranks))
    ]
    if rank:
        share.trunk, share.trunk_blocks = [], []
    for cached in ("expert_bytes", "trunk_bytes", "trunk_places"):
        vars(share).pop(cached, None)
    return share


def contents(checkpoint: Checkpoint) -> str:
    """Like its `identity`, but the same for a copy of its folder on another machine."""
    if checkpoint.manifest or checkpoint.is_remote:
        return checkpoint.identity
    samples = {}
    for name, tensor in checkpoint.tensors.items():
        with (checkpoint.source.folder / tensor.file).open("rb", buffering=0) as file:
            step = -(-tensor.spec.nbytes // SAMPLES)
            starts = range(tensor.offset, tensor.offset + tensor.spec.nbytes - step + 1, step or 1)
            samples[name] = checksum(os.pread(file.fileno(), min(step, 4096), at) for at in starts)
    return fingerprint([checkpoint.config, samples])
