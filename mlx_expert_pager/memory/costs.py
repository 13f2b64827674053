"""Upper bounds on what a model's KV cache and forward passes take."""

from dataclasses import dataclass

from shard_tools.formats.catalog import Layout

from ..backends.base import Backend, Product

CACHE_STEP = 256  # mlx-lm's caches grow by this many tokens.
WAVE = 16  # Experts that prefill computes together, while twice as many load.
PART_ROWS = 4096  # Uses of experts that a layer-wise prefill computes at once.
SPACING = 512  # Tokens between checkpoints.
FEW_QUERIES = 8  # For so few tokens, MLX may compute attention without its fused kernel.
# Logits, their float32 copies, and the sorted values and indices of top-p: about ten arrays of two
# to eight bytes an item.
SAMPLING_BYTES = 64
# Requests may hold this much within the ledger's slack. More is charged in steps of that size.
FREE_REQUEST_BYTES = REQUEST_STEP = 16 * 10**6
PROMPT_TOKEN_BYTES = 900  # What the server and the prompt builder ask for ordinary text.
# The nodes of a graph that is not yet computed, as measured on the tests' families with a margin:
# for a layer, and for each token of a recurrence that has no kernel.
LAYER_GRAPH_BYTES, SCAN_GRAPH_BYTES = 180_000, 24_000


def request_charge(nbytes: int) -> int:
    """What the budget is charged for requests that hold so much."""
    return -(-max(0, nbytes - FREE_REQUEST_BYTES) // REQUEST_STEP) * REQUEST_STEP


def request_bytes(context: int) -> int:
    """The most that is charged for one request whose text fills the context."""
    return request_charge(PROMPT_TOKEN_BYTES * context)


def checkpoints(tokens: int) -> int:
    """How many checkpoints a cache that can't be rewound may keep. Each takes memory from the
    slots, so a short conversation, which is cheap to read again, keeps only one."""
    return 1 if tokens <= 2048 else 2 if tokens <= 4096 else 4


@dataclass(frozen=True)
class CacheLayer:
    token_bytes: int
    window: int | None  # The most tokens that it keeps. Recurrent state counts as one.
    rewinds: bool

    def size(self, tokens: int, chunk: int) -> int:
        if self.window == 1:
            return self.token_bytes
        # A prefill can leave up to a step of spare room, and a window holds a chunk on top.
        held = tokens + CACHE_STEP
        if self.window:
            held = min(held, self.window + max(chunk, CACHE_STEP))
        return self.token_bytes * held


@dataclass(frozen=True)
class Shape:
    """The figures of a model that its costs depend on."""

    top_k: int
    hidden: int
    expert_width: int
    dense_width: int
    heads: int
    vocabulary: int
    itemsize: int  # Of the activations.
    max_context: int
    cache: tuple[CacheLayer, ...]
    kv_quantization: tuple[int, int] | None  # Group size and bits.
    plain_attention: bool  # All of it is MLX's one attention call, which a backend may fuse.
    head_dims: frozenset[int]  # The queries' sizes in that call; 0 where the values' size differs.
    sinks: bool  # That call is given attention sinks.
    gated_delta: bool  # Its recurrent layers, if any, follow the gated delta rule.
    loops: bool  # They follow another rule, whose graph has nodes for each token.
    # Where latent attention caches only its latent: that, and the key and value that a chunk makes
    # of it for each head and position. Otherwise zero.
    latent_width: int
    expanded_width: int
    products: frozenset[Product] = frozenset()

    @property
    def rewinds(self) -> bool:
        """Whether the whole cache can go back to any token."""
        return all(layer.rewinds for layer in self.cache)

    @property
    def token_bytes(self) -> int:
        """What each token adds to the layers that keep them all."""
        return sum(layer.token_bytes for layer in self.cache if layer.rewinds)

    @property
    def state_bytes(self) -> int:
        """The state of its recurrent layers, which every step replaces whole."""
        return sum(layer.token_bytes for layer in self.cache if layer.window == 1)

    def cache_bytes(self, tokens: int, chunk: int = CACHE_STEP) -> int:
        return sum(layer.size(tokens, chunk) for layer in self.cache)


@dataclass(frozen=True)
class Costs:
    shape: Shape
    backend: Backend
    layouts: tuple[Layout, ...]
    draft_token_bytes: int = 0  # Of a draft model's cache.
    downloads: bool = False  # Experts may have to come from the hub.

    @property
    def largest_expert(self) -> int:
        return max(layout.nbytes for layout in self.layouts)

    @property
    def freed_arrays(self) -> int:
        """The limit of MLX's cache of freed arrays. On a GPU it covers all that a decode step
        frees, so the next step allocates nothing. Only `backend.cache_bytes` is charged: the rest
        lies in the workspace, and a GPU empties the cache when memory reaches MLX's limit."""
        s, backend = self.shape, self.backend
        layer = self._activations(1) + self.experts_work(1)
        step = s.state_bytes + len(s.cache) * layer + SAMPLING_BYTES * s.vocabulary
        return max(backend.cache_bytes, step if backend.cache_evicts else 0)

    def kv(self, tokens: int, chunk: int) -> int:
        """One cache of so many tokens, at the moment when it grows."""
        sizes = [layer.size(tokens, CACHE_STEP) for layer in self.shape.cache if layer.window != 1]
        # A layer is copied to grow. Where the old copies linger, all layers' do at once.
        growing = 2 * max(sizes, default=0) + (sum(sizes) if self.backend.frees_late else 0)
        draft = self.draft_token_bytes * (tokens + CACHE_STEP)
        return self.shape.cache_bytes(tokens, chunk) + growing + draft

    def conversation(self, tokens: int, chunk: int) -> int:
        """One cache and its checkpoints."""
        return self.kv(tokens, chunk) + checkpoints(tokens) * self.snapshot(tokens, chunk)

    def decoding(self, rows: int, context: int) -> int:
        """What decoding holds beside its cache: the old state that lets it take steps back. That
        is one state for each step in flight, or a whole snapshot for a draft of so many tokens."""
        ahead = self.backend.steps_in_flight * self.shape.state_bytes + self.work(1, context)
        return max(ahead, self.snapshot(context, rows) + self.work(rows, context))

    def further_reply(self, tokens: int) -> int:
        """What `decoding` grows by, for each reply in a batch but the first."""
        s = self.shape
        old = max(self.backend.steps_in_flight * s.state_bytes, self.snapshot(tokens, 0))
        return old + SAMPLING_BYTES * s.vocabulary

    def snapshot(self, tokens: int, chunk: int) -> int:
        """One copy of the layers that can't be rewound."""
        return sum(x.size(tokens, chunk) for x in self.shape.cache if not x.rewinds)

    def waiting(self, tokens: int, position: int, layers: int) -> int:
        """What a chunk that ends at `position` holds between two of so many MoE layers, while a
        prompt is read layer by layer."""
        s = self.shape
        # The residual, the experts' input and a float32 copy or two, then the router's choices.
        token = 6 * s.hidden * s.itemsize + 2 * layers * s.top_k
        # Masks that all layers share: a window's, and unless attention makes its own, the rest's.
        token += max(min(layer.window or 0, position) for layer in s.cache) + tokens
        token += 0 if s.plain_attention and not s.kv_quantization else position
        if s.loops:
            token += SCAN_GRAPH_BYTES * sum(layer.window == 1 for layer in s.cache)
        return tokens * token + LAYER_GRAPH_BYTES * max(layers, len(s.cache))

    def layer(self, tokens: int, chunk_work: int) -> int:
        """What a layer-wise prefill holds for one layer: the experts' inputs and outputs for so
        many tokens, and the work on either a chunk or a part of the experts' rows."""
        s, late = self.shape, 2 if self.backend.frees_late else 1
        held = tokens * (1 + s.top_k) * s.hidden * s.itemsize
        part = self.experts_work(min(tokens, -(-PART_ROWS // s.top_k))) + self._copies(tokens)
        return late * held + max(chunk_work, late * part)

    def experts_work(self, tokens: int) -> int:
        """For each chosen expert: its input, and its output as computed, joined and put in order;
        then its gate, its up-projection and their product. The rows that fill up two waves' last
        tiles are neither joined nor put in order."""
        s, backend, rows = self.shape, self.backend, tokens * self.shape.top_k
        experts = min(2 * backend.joined_waves * WAVE, rows) if tokens > 1 else 0
        fillers = experts * (backend.tile_rows - 1)
        width = 2 * s.hidden + 3 * s.expert_width
        return (rows * (width + 2 * s.hidden) + fillers * width) * s.itemsize

    def work(self, tokens: int, position: int) -> int:
        """What a forward pass of `tokens`, ending at `position`, holds at once."""
        s, backend = self.shape, self.backend
        need = self._attention(tokens, position)
        if tokens > 1:
            width = s.expanded_width + 2 * s.latent_width * backend.copies_broadcasts
            need += position * s.heads * width * s.itemsize * backend.layers_in_flight
        need += self.experts_work(tokens) + self._activations(tokens)
        if s.kv_quantization:  # Its rotation makes two float32 copies of queries twice as wide.
            need += tokens * 16 * s.hidden
        need += self._recurrence(tokens) + backend.scratch_bytes(position)
        need += self._copies(tokens) + SAMPLING_BYTES * s.vocabulary
        return need * (2 if backend.frees_late else 1)

    def _copies(self, tokens: int) -> int:
        """Of experts, for the two waves that may be in flight."""
        copies = self.backend.expert_copies * (tokens > 1)
        if any(map(self.backend.widens, self.layouts)):
            copies = 3  # A 16-bit expert and its float32 copy.
        return int(2 * WAVE * self.largest_expert * copies)

    def _attention(self, tokens: int, position: int) -> int:
        """Two boolean masks and, unless a kernel fuses attention, each head's scores."""
        s, backend = self.shape, self.backend
        # MLX masks and normalises plain scores in place, and two layers' may be in flight. With
        # sinks, or in attention that is written in Python, each of those steps may copy them.
        copies = 2 if s.plain_attention and not (s.kv_quantization or s.sinks) else 3
        scores = copies * s.heads * s.itemsize
        fuses = backend.fuses_quantized_attention if s.kv_quantization else backend.fuses_attention
        if s.plain_attention and fuses:
            return tokens * position * 2
        plain = s.plain_attention and not s.kv_quantization and s.itemsize == 2
        if plain and s.head_dims and all(size in backend.fused_head_dims for size in s.head_dims):
            # MLX's own kernel may want the mask as numbers.
            return position * (tokens * (2 + s.itemsize) + min(tokens, FEW_QUERIES) * scores)
        return tokens * position * (2 + scores)

    def _activations(self, tokens: int) -> int:
        """Of one layer, counted from mlx-lm's blocks: queries, keys, values, their rotated copies,
        float32 norms and the residual come to less than 24 arrays of the hidden size."""
        s = self.shape
        return tokens * (24 * s.hidden + 3 * s.dense_width) * s.itemsize

    def _recurrence(self, tokens: int) -> int:
        s, backend = self.shape, self.backend
        state = max((layer.token_bytes for layer in s.cache if layer.window == 1), default=0)
        if not state:
            return 0
        if s.gated_delta and backend.fuses_gated_delta:
            # Projections four times the hidden size, through a convolution and a float32 norm.
            return tokens * 16 * s.hidden * 4 + 4 * state
        # Mamba's scan also makes float32 matrices of each head over blocks of 256 tokens.
        need = tokens * (48 * s.hidden + 16 * s.heads * min(tokens, 256)) * 4
        if s.loops:  # Jamba has a state and a decay for each token, and each step copies the first.
            need += backend.scan_copies * tokens * state
        # A step makes four arrays of the state's size, and MLX queues about sixteen steps.
        return need + state * 4 * (min(tokens, 16) if backend.unrolls_scans else 1)
