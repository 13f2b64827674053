"""`mep doctor`'s checks of what the ledger and the governor assume of this machine."""

import tempfile
from pathlib import Path

import mlx.core as mx

from shard_tools.formats.arrays import clear_cache
from shard_tools.report import size

from ..api.session import Session
from ..errors import BudgetError, translated
from ..memory.system import System
from .shapes import SMALL
from .synthetic import write_checkpoint

Result = tuple[bool, str]
PROBE_BYTES = 128 * 10**6


def footprint(system: System) -> Result:
    """An array counts in the footprint, and leaves it in the time that a resize waits."""
    system.backend.warm_up()
    mx.eval(mx.ones(4, mx.uint8))  # So that compiling this kernel is not counted.
    system.return_freed_memory()
    system.sleep(system.linger_seconds)
    before = system.footprint()
    mx.eval(array := mx.ones(PROBE_BYTES, mx.uint8))
    gained = system.footprint() - before
    del array
    mx.synchronize()
    clear_cache()
    began, allowed = system.now(), 2 * system.linger_seconds + 0.1
    while (
        held := system.footprint() - before > 0.1 * PROBE_BYTES
    ) and system.now() - began < allowed:
        system.sleep(0.01)
    left = (
        f"{'was still there' if held else 'left'} {system.now() - began:.2f} s after it was freed"
    )
    counted = 0.9 < gained / PROBE_BYTES < 1.25
    return counted and not held, f"an array of {size(PROBE_BYTES)} added {size(gained)}, and {left}"


def pressure(system: System) -> Result:
    total, available = system.ram()
    return (
        True,
        f"{system.pressure().name.lower()}, with {size(available)} of {size(total)} available",
    )


def out_of_memory(system: System) -> Result:
    """MLX's refusal of an impossible array is recognised, and so gets its advice."""
    if not system.backend.refuses_allocations:
        return True, "not tried: only Metal refuses an impossible array without asking for it"
    try:
        with translated():
            mx.eval(mx.zeros((2**20, 2**20), mx.uint8))
    except BudgetError as error:
        return True, f"recognised: {str(error.__cause__)[:80]}"
    return False, "an array of a terabyte was not refused"


def budget(system: System) -> Result:
    """A chat within a budget, which is then lowered and raised so that the pools are resized."""
    config = SMALL | {"num_experts": 256, "num_experts_per_tok": 2}
    with tempfile.TemporaryDirectory() as temporary:
        folder, least = write_checkpoint(config, Path(temporary), bits=4), 0
        try:
            Session(folder, 1, context=256)
        except BudgetError as error:
            least = error.min_budget_bytes
        passed, steps, replies = True, [], set()
        with Session(folder, least + 90 * 10**6, context=256, learn=False) as session:
            for more in (90, 30, 90):
                session.set_budget(allowed := least + more * 10**6)
                reply = session.chat([{"role": "user", "content": "Hi"}], max_tokens=4)
                system.sleep(system.linger_seconds)
                passed &= (now := system.footprint()) <= allowed
                replies.add(tuple(reply.tokens))
                steps.append(
                    f"{size(now)} of {size(allowed)} at {reply.stats.resident_fraction:.0%}"
                )
    return passed and len(replies) == 1, "footprint through two resizes: " + ", ".join(steps)
