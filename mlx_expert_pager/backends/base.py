"""What the rest of mep asks of a backend. The defaults are a GPU's."""

import os
from collections.abc import Callable, Collection, Container
from functools import cache
from typing import Any, NamedTuple

import mlx.core as mx

from shard_tools import report
from shard_tools.formats.catalog import Layout

from .slot_memory import CopiedMemory, SlotMemory, works

MB = 10**6
# Takes what `gate` in native/gate.h does, from the layer on, and gives the same. But its guess may
# also be the next router's scores for one token.
Gate = Callable[..., mx.array]


class Product(NamedTuple):
    """A kind of quantised product, for which a GPU may need kernels of its own."""

    dtype: str  # Of the activations.
    outputs: int
    inputs: int
    group_size: int
    bits: int
    mode: str


def are_scores(guess: mx.array) -> bool:
    return mx.issubdtype(guess.dtype, mx.floating)


class Backend:
    """It has no state that changes, so any thread may use it."""

    name: str
    kernels = "MLX's"
    suits_large_models = True  # Fast enough for `mep chat` to offer a 35B model.

    # For the budget.
    driver_bytes = 0  # What the driver comes to take, beyond what is measured at load.
    compiler_bytes = 0  # What compiling a quantised product takes for a while.
    cache_bytes = 64 * MB  # Of freed arrays that MLX keeps for reuse, beside a step's own room.
    cache_evicts = True  # That cache drops its oldest arrays at its limit, and at the memory limit.
    steps_in_flight = 2  # Decode steps that may have to be taken back.
    expert_copies = 0.2  # A wave's activations, as a share of its experts' bytes.
    fuses_attention = False  # If not, the scores of a whole chunk are held at once.
    fuses_quantized_attention = False
    fused_head_dims: Container[int] = ()  # For which MLX itself fuses a chunk's 16-bit attention.
    fuses_gated_delta = False
    unrolls_scans = True  # Without a kernel, several steps of a recurrence are in flight at once.
    scan_copies = 6  # Of its states for all tokens, that a recurrence in a Python loop holds.
    layers_in_flight = 1  # Whose expanded keys and values are held at once.
    copies_broadcasts = True  # A quantised product copies an input that its matrices share.
    frees_late = False  # Freed arrays stay in the footprint for a while.
    opening_tokens = 384  # Reserved from the start, so that a short chat resizes nothing.
    resize_step = 0.02  # Of the slots: how much further than it must a resize goes.
    maps_lazily = False  # Slots take no memory until they are first written.
    refuses_allocations = False  # Too large an array is an error, and never handed to the driver.

    # For paging.
    # A GPU idles while a paged layer waits for its router, so whole layers pay sooner than on the
    # CPU. From CUDA's timings the best share is near a half. For Metal that is a forecast: with
    # gates of 180 µs and a MacBook Air's SSD, the miss curve puts it from 0.5 to 0.6.
    paged_share = 0.5
    submits_early = True  # The device computes a layer's experts while Python builds the next.
    computes_while_reading = False  # A GPU does better with fewer, larger calls.
    layers_per_submit = 1  # Of those behind gates, which go to the device together.
    gates_pay = True  # As measured. If that isn't known, decode steps try with and without.
    computes_during_gates = False  # Other kernels can be put between a gate and its experts.
    gates_rows = True  # An embedding's rows are read by a node of the graph too.
    compiles_experts = True
    brief_chunk = 512  # Tokens that a resident model reads in about a second, while replies wait.
    tile_rows = 1  # Prefill gives an expert its rows in tiles of so many.
    joined_waves = 1  # Of experts that are already in slots, which prefill computes as one.
    casts_weights = True  # Activations of another type make MLX convert all of an array's weights.

    # For speculation and measuring.
    compiles_kernels = True  # On their first use, which is then slow.
    scores_in_float32 = False  # Whether `mep eval` does by default.
    parallel_rows = True  # A few tokens in one pass take little longer to compute than one.
    orders_windows = False  # A full sliding window is summed in one order for any number of tokens.
    probe_rows = 32768  # Of a matrix 4,096 wide that takes long enough to time.

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Whatever `function` computes, it computes with this backend's kernels."""
        return function(*args)

    def describe(self) -> str:
        """The hardware, to label figures with."""
        return f"{mx.device_info().get('device_name', 'GPU')} ({self.name})"

    def warm_up(self) -> None:
        """Start the driver, so that a measurement of the process includes it."""

    def compile_first(self, products: Collection[Product], budget: int, in_use: int) -> None:
        """Before a load, where compiling them on first use would go over the budget."""

    def device_bytes(self) -> tuple[int, int]:
        """Memory in use that the process's RSS leaves out, now and at its peak."""
        return mx.get_active_memory() + mx.get_cache_memory(), mx.get_peak_memory()

    def device_limit(self) -> int | None:
        """The most that the GPU may use."""
        return None

    def device_free(self) -> int | None:
        """Free memory of a GPU that has its own."""
        return None

    def may_wire(self) -> int:
        """How much of MLX's memory may be kept from being swapped."""
        return 0

    def refresh_cache(self, limit: int) -> None:
        """Let MLX's cache of freed arrays, which is limited to `limit` bytes, take new sizes. A
        GPU's evicts the oldest by itself."""

    def scratch_bytes(self, context: int) -> int:
        """What the kernels hold outside MLX's arrays."""
        return 0

    def widens(self, layout: Layout) -> bool:
        """Whether such experts can be multiplied only as float32 copies."""
        return False

    def slot_memory(self) -> type[SlotMemory]:
        if os.environ.get("MEP_WRITER") == "copied":
            return CopiedMemory
        direct: Any = self._direct_memory()
        return _or_copied(direct)

    @property
    def copies_slots(self) -> bool:
        """Whether the host can copy experts from one pool to another."""
        return self.slot_memory() is SlotMemory

    @staticmethod
    def gate_stream() -> mx.Stream:
        """On the CPU it is the model's own. On Metal the model has another, so the gates have this
        one to themselves."""
        return mx.default_stream(mx.cpu)

    def gate_hazard(self) -> str | None:
        """Why gates must not be used in this process, if so."""
        return None

    def new_gate(self, core: Any, readers: int, expert_bytes: int) -> Gate:
        """For a native core that has read nothing yet."""

        def gate(layer: int, update: Any, ids: mx.array, guess: Any, *rest: Any) -> mx.array:
            if guess is not None and are_scores(guess):
                guess = mx.argsort(-guess, axis=-1)[..., : ids.size]
            return core.gate(self.gate_stream(), layer, update, ids, guess, *rest)

        return gate

    def _direct_memory(self) -> type[SlotMemory]:
        return SlotMemory


@cache
def _or_copied(direct: type[SlotMemory]) -> type[SlotMemory]:
    if works(direct):
        return direct
    report.warn("Writing straight into slots doesn't work here, so experts are copied: slower.")
    return CopiedMemory
