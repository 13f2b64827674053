"""A model of macOS, from Apple's and MLX's sources and peers' reports. No Mac has checked it.

`mep doctor` checks each of its assumptions on a real one.
"""

import random

from mlx_expert_pager.backends import MetalBackend
from mlx_expert_pager.measure.shapes import SHAPES
from mlx_expert_pager.measure.synthetic import lazy_model
from mlx_expert_pager.memory.costs import CACHE_STEP, Costs, checkpoints
from mlx_expert_pager.memory.governor import Governor
from mlx_expert_pager.memory.ledger import Ledger
from mlx_expert_pager.memory.lending import Chunk
from mlx_expert_pager.memory.system import MacSystem, Pressure
from mlx_expert_pager.model import shape
from mlx_expert_pager.options import Options
from shard_tools import mlxlm
from shard_tools.formats.arrays import spec_of
from shard_tools.formats.catalog import Catalog, Layer

GIB, MB = 2**30, 10**6
INTERPRETER = 190 * MB  # As a load measures it on Linux, with a tokenizer as large as Qwen3.6's.
PROCESS = INTERPRETER + 45 * MB  # With an allowance for Metal's driver.
OUT_OF_MEMORY = (
    "[METAL] Command buffer execution failed: Insufficient Memory "
    "(00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)"
)


class Metal(MetalBackend):
    def __init__(self, ram):
        self.ram = ram

    def device_limit(self):
        return 2 * self.ram // 3


class Mac(MacSystem):
    """Freed memory lingers for up to half a second. Pressure follows what is left of the RAM once
    other programs and we have ours, and the GPU fails past its allowance."""

    def __init__(self, gibibytes, seed=0, others=2 * GIB):
        super().__init__(Metal(gibibytes * GIB))
        self.total, self.others, self.forced = gibibytes * GIB, others, None
        self.time, self.dice = 0.0, random.Random(seed)
        self.process, self.arrays, self.peak, self.lingering = PROCESS, 0, 0, []

    def allocate(self, nbytes):
        self.arrays += nbytes
        self.peak = max(self.peak, self.footprint())
        if self.arrays > self.backend.device_limit():
            raise RuntimeError(OUT_OF_MEMORY)

    def free(self, nbytes):
        self.arrays -= nbytes
        self.lingering.append((self.time + self.dice.uniform(0.05, 0.5), nbytes))

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds
        self.lingering = [(until, n) for until, n in self.lingering if until > self.time]

    def footprint(self):
        return self.process + self.arrays + sum(n for _, n in self.lingering)

    def array_bytes(self):
        return self.arrays

    def ram(self):
        return self.total, self.total - self.others - self.footprint()

    def pressure(self):
        left = self.ram()[1] / self.total
        level = (
            Pressure.CRITICAL
            if left < 0.02
            else Pressure.WARNING
            if left < 0.12
            else Pressure.NORMAL
        )
        return self.forced or level


def true_shape(config=SHAPES["qwen3.6-35b-a3b"]):
    """The catalog and the figures of a model at 4 bits, from mlx-lm's own lazy model of it."""
    model, config = lazy_model(config, bits=4)
    catalog, modules = Catalog(), mlxlm.expert_modules(model)
    catalog.layers = [
        Layer(path, [mlxlm.layout_of(m)] * len(next(iter(mlxlm.stacks(m).values()))))
        for path, m in modules
    ]
    experts = tuple(path for path, _ in modules)
    arrays = mlxlm.parameters(model).items()
    catalog.trunk = [spec_of(*pair) for pair in arrays if not pair[0].startswith(experts)]
    return catalog, shape.measure(model, config, None)


def ledger(system, model, options):
    """As a load makes it, with the embedding table left on disk unless it is the head too."""
    catalog, figures = model
    costs = Costs(figures, system.backend, (catalog.layers[0].layout,))
    tied = not any("lm_head" in spec.name for spec in catalog.trunk)
    trunk = sum(spec.nbytes for spec in catalog.trunk if tied or ".embed" not in spec.name)
    return Ledger(catalog, costs, options, system, system.footprint(), trunk)


class Chat:
    """The real ledger and governor, over pools and a KV cache that are only numbers."""

    unwritten_bytes = 0

    def __init__(self, mac, model, budget, borrows=False):
        """If it `borrows`, a prompt of several chunks is read layer by layer."""
        self.borrows = borrows
        self.mac, self.tokens, self.reserved, self.resizes = mac, 0, 0, []
        self.ledger = ledger(mac, model, Options(budget))
        self.ledger.require_fit()
        self.slots = self.ledger.slots()
        self.first_slots, self.cache, self.keys = sum(self.slots), 0, 0
        mac.allocate(self.ledger.statement()["trunk"] + self.ledger.plan.slot_bytes(self.slots))
        # After the load come the classifier, threads, the driver's pipelines and MLX's cache.
        mac.process += mac.dice.randrange(60 * MB, 130 * MB)
        mac.allocate(mac.backend.cache_bytes)
        self.governor = Governor(self.ledger, self, mac)

    def resize(self, pool, slots, once_freed):
        cost = self.ledger.plan.slot_costs[pool]
        self.mac.free(self.slots[pool] * cost)
        once_freed()
        self.mac.allocate(slots * cost)
        self.slots = [slots if i == pool else n for i, n in enumerate(self.slots)]
        self.resizes.append((self.mac.time, self.tokens))

    def carry(self, pool, slots):
        cost = self.ledger.plan.slot_costs[pool]
        self.mac.allocate(slots * cost)
        self.mac.free(self.slots[pool] * cost)
        self.slots = [slots if i == pool else n for i, n in enumerate(self.slots)]
        self.resizes.append((self.mac.time, self.tokens))

    def wait(self, seconds):
        for _ in range(int(seconds)):
            self.mac.sleep(1)
            self.governor.check()

    def turn(self, prompt, reply):
        plan, mac = self.ledger.plan, self.mac
        if self.tokens + prompt + reply > plan.context:
            self.tokens = plan.context // 4  # The oldest turns are dropped.
            self.take(0, 0, seconds=0)
        while prompt:
            self.make_room(prompt)
            count = plan.next_chunk(self.tokens, prompt)
            bound = plan.costs.work(count, self.tokens + count)
            chunks = [*map(Chunk, plan.chunks(self.tokens, prompt))] if self.borrows else []
            if loan := self.ledger.lend(self.tokens, chunks):
                count, bound = loan.tokens, loan.nbytes
                self.governor.check()
            # A pass holds half its bound, while as much again from the last one lingers.
            self.take(count, bound // 2, seconds=0.5 + count / 300)
            prompt -= count
        if self.borrows:
            self.ledger.lend(0, [])
            self.governor.check()
        # Steps keep their old state until they are checked, and then MLX keeps it for the next.
        mac.sleep(0.5)
        mac.allocate(old := mac.backend.steps_in_flight * plan.shape.state_bytes)
        for _ in range(reply):
            self.make_room(1)
            self.take(1, 0, seconds=mac.dice.uniform(0.04, 0.12))
        mac.free(old)

    def make_room(self, tokens):
        if not self.tokens + tokens <= self.reserved <= self.tokens + tokens + CACHE_STEP // 2:
            self.reserved = self.tokens + tokens + CACHE_STEP // 2
            self.ledger.hold_kv(self.ledger.plan.conversation(self.reserved))
        self.governor.check()

    def take(self, tokens, work, seconds):
        mac, figures = self.mac, self.ledger.plan.shape
        self.tokens += tokens
        # The cache grows in steps, by copying, and recurrent state has its checkpoints.
        keys = figures.cache_bytes(self.tokens // CACHE_STEP * CACHE_STEP) - figures.state_bytes
        grown = keys + (1 + checkpoints(self.reserved)) * figures.state_bytes
        if grown != self.cache:
            copied, self.keys = self.keys, keys
            mac.allocate(copied)
            mac.allocate(max(0, grown - self.cache))
            mac.free(copied + max(0, self.cache - grown))
            self.cache = grown
        mac.allocate(work)
        mac.sleep(seconds)
        mac.free(work)
