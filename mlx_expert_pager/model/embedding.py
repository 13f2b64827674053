"""An embedding table that stays on disk. A token needs one row of it, and slots get its memory."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools import mlxlm
from shard_tools.formats.arrays import dtype_of
from shard_tools.routers import replace_module

from ..errors import UsageError
from ..storage.store import Store
from . import kvcache

MIN_BYTES = 32 * 10**6  # A smaller table buys too few slots to be worth a wait at each token.


@dataclass(frozen=True)
class Table:
    path: str  # Of its module.
    tensors: dict[str, str]  # Each parameter's name in the module, and in the trunk.
    nbytes: int


def find_table(model: nn.Module, stored_names: dict[int, str]) -> Table | None:
    """The largest embedding of a lazy model, if it is stored as it is used and only ever looked up.

    `stored_names` gives the trunk's name for an array, by the array's `id`.
    """
    tables = []
    for path, module in model.named_modules():
        if type(module) in (nn.Embedding, nn.QuantizedEmbedding):
            arrays = mlxlm.parameters(module)
            if all(id(a) in stored_names and len(a) == len(module.weight) for a in arrays.values()):
                tensors = {name: stored_names[id(array)] for name, array in arrays.items()}
                tables.append(
                    (Table(path, tensors, sum(a.nbytes for a in arrays.values())), module)
                )
    table, module = max(tables, key=lambda pair: pair[0].nbytes, default=(None, None))
    if table is None or table.nbytes < MIN_BYTES:
        return None
    # A model that also uses the table as its output head, or in any other way, fails here.
    replace_module(model, table.path, _LookupOnly(module))
    try:
        model(mx.zeros((1, 1), mx.int32), cache=kvcache.make(model))
    except (AttributeError, KeyError):
        return None
    finally:
        replace_module(model, table.path, module)
    return table


class _LookupOnly(nn.Module):
    def __init__(self, original: nn.Module):
        super().__init__()
        self.look_up = original.__call__

    def __call__(self, ids: mx.array) -> mx.array:
        return self.look_up(ids)


class PagedEmbedding(nn.Module):
    """Reads the rows that are asked for, and lets mlx-lm's own module look them up."""

    def __init__(self, original: nn.Module, table: Table, store: Store):
        super().__init__()
        self.table, self.store = table, store
        self.gate: Callable[[mx.array, dict[str, int]], list[mx.array] | None] = lambda *_: None
        for stored in table.tensors.values():
            store.locate_rows(stored)
        # Not an ordinary attribute, or its placeholders would count as parameters.
        object.__setattr__(self, "original", original)

    def __call__(self, ids: mx.array) -> mx.array:
        specs = [self.store.catalog.trunk_places[name][0] for name in self.table.tensors.values()]
        data = self.gate(ids, {spec.name: spec.nbytes // spec.shape[0] for spec in specs})
        places = mx.arange(ids.size)
        if data is None:
            rows, order = np.unique(np.asarray(ids), return_inverse=True)
            if rows.size and not 0 <= rows[0] <= rows[-1] < len(self.original.weight):
                raise UsageError(f"Token ids must lie from 0 to {len(self.original.weight) - 1}.")
            data = [mx.array(self.store.read_rows(spec.name, rows.tolist())[1]) for spec in specs]
            places = mx.array(order)
        few = copy.copy(self.original)
        for name, spec, held in zip(self.table.tensors, specs, data):
            few[name] = held.view(dtype_of(spec)).astype(self.original[name].dtype)
        return few(places.reshape(ids.shape))

    def set_dtype(self, dtype: mx.Dtype) -> None:
        self.original.set_dtype(dtype)
