"""A Q4_K_M file of Qwen3-30B-A3B's shape whose own routers follow a trace, in any program.

    python scripts/traced_gguf.py FILE.gguf TURNS/*.npz

Each of the trace's first 1,024 positions is a token. Its embedding marks that position, so strongly
that the other weights, which are random, can't drown it. The routers map the mark to the trace's
experts, and the output head maps it to the next position's token. A greedy reply therefore walks
the trace, and nothing is patched.

That alone would make lookahead perfect. So the mark stands in both halves of the hidden state, and
the layers' norms let the halves through in turn. A router has the trace in its own layer's half.
In the other, which only lookahead shows it, a fifth of the experts are wrong.

It needs llama-cpp-python, for its quantiser.
"""

import argparse
import ctypes
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from tokenizers.pre_tokenizers import ByteLevel

from mlx_expert_pager.measure.replay import NAMED
from mlx_expert_pager.measure.shapes import SHAPES
from mlx_expert_pager.measure.synthetic import TEMPLATE
from mlx_expert_pager.storage.traces import load_trace
from shard_tools.files import require_disk

SHAPE = SHAPES["qwen3-30b-a3b"]
HIDDEN, LAYERS, EXPERTS = SHAPE["hidden_size"], SHAPE["num_hidden_layers"], SHAPE["num_experts"]
POSITIONS = HIDDEN // 2
MARK = 4096.0  # The layers together add about 10 to each element of the hidden state.
NEARBY = 32  # A wrong guess is an expert that the layer uses within so many tokens.
Table = dict[str, tuple[tuple[int, ...], Kind]]


def routing(paths: list[Path]) -> np.ndarray:
    """`[layers, positions, top_k]`. A position's token has the same number."""
    return np.concatenate([load_trace(path)[0] for path in paths], axis=1)[:, :POSITIONS]


def text(position: int) -> str:
    return f"<{position}>"


def guesses(experts: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Of one layer's `[positions, top_k]`."""
    guessed = experts.copy()
    for at, rank in np.argwhere(random.random(experts.shape) >= NAMED):
        near = experts[max(0, at - NEARBY) : at + NEARBY].ravel()
        guessed[at, rank] = random.choice(near[~np.isin(near, [experts[at], guessed[at]])])
    return guessed


def router(layer: int, experts: np.ndarray, random: np.random.Generator) -> np.ndarray:
    weights = np.zeros((EXPERTS, 2, POSITIONS), np.float32)
    scores = np.linspace(4, 3, experts.shape[1]) / POSITIONS**0.5
    for half, chosen in enumerate((experts, guesses(experts, random))):
        weights[chosen, (layer + half) % 2, np.arange(len(chosen))[:, None]] = scores
    return weights.reshape(EXPERTS, HIDDEN)


def tensor_table() -> Table:
    head, width = SHAPE["head_dim"], SHAPE["moe_intermediate_size"]
    queries, keys = head * SHAPE["num_attention_heads"], head * SHAPE["num_key_value_heads"]
    table: Table = {
        "output": ((SHAPE["vocab_size"], HIDDEN), Kind.Q6_K),
        "output_norm": ((HIDDEN,), Kind.F32),
        "token_embd": ((SHAPE["vocab_size"], HIDDEN), Kind.Q4_K),
    }
    for layer in range(LAYERS):
        # Q4_K_M gives more bits to the layers at both ends, and to every third one between.
        inner = layer - LAYERS // 8
        mixed = Kind.Q4_K if 0 <= inner < LAYERS * 3 // 4 and inner % 3 != 2 else Kind.Q6_K
        own: Table = {
            "attn_k": ((keys, HIDDEN), Kind.Q4_K),
            "attn_k_norm": ((head,), Kind.F32),
            "attn_norm": ((HIDDEN,), Kind.F32),
            "attn_output": ((HIDDEN, queries), Kind.Q4_K),
            "attn_q": ((queries, HIDDEN), Kind.Q4_K),
            "attn_q_norm": ((head,), Kind.F32),
            "attn_v": ((keys, HIDDEN), mixed),
            "ffn_down_exps": ((EXPERTS, HIDDEN, width), mixed),
            "ffn_gate_exps": ((EXPERTS, width, HIDDEN), Kind.Q4_K),
            "ffn_gate_inp": ((EXPERTS, HIDDEN), Kind.F32),
            "ffn_norm": ((HIDDEN,), Kind.F32),
            "ffn_up_exps": ((EXPERTS, width, HIDDEN), Kind.Q4_K),
        }
        table |= {f"blk.{layer}.{name}": entry for name, entry in own.items()}
    return table


def quantized(values: np.ndarray, kind: Kind) -> bytes:
    """The `gguf` package can't write the K types."""
    from llama_cpp._ggml import libggml

    values = np.ascontiguousarray(values, np.float32)
    out = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    sizes = map(ctypes.c_int64, (0, *values.shape))
    libggml.ggml_quantize_chunk(int(kind), values.ctypes, out.ctypes, *sizes, None)
    return out.tobytes()


class Contents:
    def __init__(self, experts: np.ndarray):
        self._experts, self._random = experts, np.random.default_rng(0)
        values = self._random.normal(0, 0.02, (2**14 + 1, 256))
        self._noise = {kind: memoryview(quantized(values, kind)) for kind in (Kind.Q4_K, Kind.Q6_K)}

    def pieces(self, name: str, shape: tuple[int, ...], kind: Kind) -> Iterator[bytes | memoryview]:
        if kind == Kind.F32:
            yield self._floats(name, shape).astype(np.float32).tobytes()
            return
        left = int(np.prod(gguf.quant_shape_to_byte_shape(shape, kind)))
        if name in ("token_embd", "output"):
            marks = MARK * np.eye(POSITIONS) if name == "token_embd" else np.eye(POSITIONS, k=-1)
            yield (rows := quantized(np.tile(marks, 2), kind))
            left -= len(rows)
        noise, block = self._noise[kind], gguf.GGML_QUANT_SIZES[kind][1]
        while left:
            yield (piece := noise[block * int(self._random.integers(2**13)) :][:left])
            left -= len(piece)

    def _floats(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if not name.endswith(("ffn_norm", "ffn_gate_inp")):
            return np.ones(shape)
        layer = int(name.split(".")[1])
        if name.endswith("ffn_norm"):
            return np.arange(HIDDEN) // POSITIONS == layer % 2
        return router(layer, self._experts[layer], self._random)


def describe(writer: gguf.GGUFWriter) -> None:
    tokens = [*map(text, range(POSITIONS)), "<|im_start|>", "<|im_end|>"]
    kinds = [gguf.TokenType.USER_DEFINED] * POSITIONS + [gguf.TokenType.CONTROL] * 2
    tokens += [*sorted(ByteLevel.alphabet()), "ab"]
    tokens += (f"#{number}" for number in range(len(tokens), SHAPE["vocab_size"]))
    for key, value in {
        "block_count": LAYERS,
        "context_length": SHAPE["max_position_embeddings"],
        "embedding_length": HIDDEN,
        "feed_forward_length": SHAPE["intermediate_size"],
        "expert_feed_forward_length": SHAPE["moe_intermediate_size"],
        "head_count": SHAPE["num_attention_heads"],
        "head_count_kv": SHAPE["num_key_value_heads"],
        "key_length": SHAPE["head_dim"],
        "value_length": SHAPE["head_dim"],
        "layer_norm_rms_eps": SHAPE["rms_norm_eps"],
        "rope_freq_base": SHAPE["rope_theta"],
        "expert_count": EXPERTS,
        "expert_used_count": SHAPE["num_experts_per_tok"],
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "qwen2",
        "token_list": tokens,
        "token_types": kinds + [gguf.TokenType.NORMAL] * (len(tokens) - len(kinds)),
        "token_merges": ["a b"],
        "eos_token_id": POSITIONS + 1,
        "chat_template": TEMPLATE,
    }.items():
        getattr(writer, f"add_{key}")(value)


def write(path: Path, experts: np.ndarray) -> None:
    writer, table, total = gguf.GGUFWriter(path, "qwen3moe"), tensor_table(), 0
    describe(writer)
    for name, (shape, kind) in table.items():
        in_bytes = gguf.quant_shape_to_byte_shape(shape, kind)
        total += (nbytes := int(np.prod(in_bytes)))
        writer.add_tensor_info(f"{name}.weight", in_bytes, np.dtype(np.uint8), nbytes, kind)
    require_disk(path.parent, total)
    contents = Contents(experts)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        for name, (shape, kind) in table.items():
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            file.writelines(contents.pieces(name, shape, kind))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("trace", type=Path, nargs="+", help="of Qwen3-30B-A3B, in order")
    args = parser.parse_args()
    experts = routing(args.trace)
    if experts.shape != (wanted := (LAYERS, POSITIONS, SHAPE["num_experts_per_tok"])):
        parser.error(f"the traces give {experts.shape} layers, tokens and choices, not {wanted}")
    write(args.file, experts)


if __name__ == "__main__":
    main()
