"""What the architectures have in common."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from ..header import Stored
from ..metadata import Config, Metadata, rope_scaling

_LAYER = re.compile(r"blk\.(\d+)\.(.+)")
_UNUSED = ("v.", "mm.", "mtp.", "a.")  # Ollama keeps the towers and the draft head in the file.
SOFTMAX, SIGMOID, SOFTMAX_OF_CHOSEN = 1, 2, 3  # The values of `expert_gating_func`.


@dataclass(frozen=True, eq=False)
class Parameter:
    """One of mlx-lm's parameters, and where in a stored tensor it comes from."""

    name: str
    stored: Stored
    stacked: bool = False  # Its first axis runs over the experts. The fields below are of one.
    rows: np.ndarray | None = None  # The stored row for each of its own.
    columns: np.ndarray | None = None
    shape: tuple[int, ...] | None = None  # If it has other axes of length one than the stored.
    function: Callable[[np.ndarray], np.ndarray] | None = None  # Its result stays in float32.
    more: Stored | None = None  # A second matrix, whose rows are numbered on from the first's.

    def select(self, indices: np.ndarray) -> "Parameter":
        """These outputs: rows of a matrix, or items of a vector, which is stored as one row."""
        if indices.max() >= self.stored.shape[self.stacked]:
            raise ValueError(f"{self.stored.name} is smaller than the metadata says")
        if len(self.stored.shape) - self.stacked == 1:
            return replace(self, columns=indices)
        return replace(self, rows=indices)


def log_of_negative(stored: np.ndarray) -> np.ndarray:
    """A recurrent layer's `A_log`, from the `A` that llama.cpp stores."""
    return np.log(-stored)


class Family:
    """One model of an architecture. Raises KeyError with the name of what its file lacks, and
    NotImplementedError for a setting or a tensor that mlx-lm's model has no place for."""

    model_type: ClassVar[str]
    pre_tokenizer: ClassVar[str]  # For files that don't name theirs.
    end_tokens: ClassVar[tuple[str, ...]] = ()  # Beside those that any vocabulary may have.
    usual_scaling = "linear"
    gating = SOFTMAX
    normalizes_weights = True  # Whether the chosen experts' weights are made to sum to one.
    pairs_rope_neighbours = False  # Whether the converter reordered the rows of q and k.
    query_parts = 1  # Two where each head's gate follows its query.

    prefix, layers, attention, experts = "", "model.layers", "self_attn", "mlp.switch_mlp"
    # mlx-lm's module for each of llama.cpp's, outside the layers and in them.
    outside: ClassVar = {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
    }
    modules: ClassVar = {
        "attn_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "post_attention_norm": "post_attention_layernorm",
        "attn_output": "self_attn.o_proj",
        "attn_out": "self_attn.o_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "ffn_gate_inp": "mlp.gate",
    }
    projections: ClassVar = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}

    def __init__(self, metadata: dict[str, Any], tensors: dict[str, Stored]):
        if any("hadamard" in key for key in metadata):
            raise NotImplementedError("weights that are rotated by a Hadamard matrix")
        self.own, self.tensors = Metadata(metadata), tensors
        self.count = self.own["block_count"] - self.own.get("nextn_predict_layers", 0)
        if self.count > len(tensors):
            raise ValueError(f"it claims {self.count} layers")
        self.num_experts, self.top_k = self.own["expert_count"], self.own["expert_used_count"]
        if not 0 < self.top_k <= self.num_experts:
            raise ValueError(f"a token can't use {self.top_k} of {self.num_experts} experts")
        self.config = self.make_config()
        self.own.refuse_unread(self.neutral_settings())

    def make_config(self) -> Config:
        """Flat, also for a family that nests it."""
        own, tensors = self.own, self.tensors
        hidden, heads = own["embedding_length"], own["attention.head_count"]
        return {
            "model_type": self.model_type,
            "vocab_size": tensors["token_embd.weight"].shape[0],
            "hidden_size": hidden,
            "intermediate_size": self.width("ffn_down_exps"),
            "num_hidden_layers": self.count,
            "num_attention_heads": heads,
            # Some files give one for each layer, with zero for the recurrent ones.
            "num_key_value_heads": int(np.max(own.get("attention.head_count_kv", heads))),
            "head_dim": own.get("attention.key_length", hidden // heads),
            "attention_bias": any(re.search(r"attn_q(kv)?\.bias", name) for name in tensors),
            "num_experts_per_tok": self.top_k,
            "rms_norm_eps": self.norm_epsilon(),
            "max_position_embeddings": own["context_length"],
            "rope_theta": own.get("rope.freq_base", 10000.0),
            "rope_scaling": rope_scaling(own, self.usual_scaling),
            "tie_word_embeddings": "output.weight" not in tensors,
        }

    def norm_epsilon(self) -> float:
        return self.own["attention.layer_norm_rms_epsilon"]

    def neutral_settings(self) -> dict[str, tuple[Any, ...]]:
        """What the metadata may say of things that mlx-lm's model fixes."""
        head = self.config["head_dim"]
        return {
            "attention.scale": (0, head**-0.5),
            "rope.dimension_count": (head,),
            "rope.freq_base_swa": (self.own.get("rope.freq_base", 10000.0),),
            "expert_gating_func": (0, self.gating),
            "expert_weights_norm": (self.normalizes_weights,),
        }

    def whole_config(self) -> Config:
        """With the language model's nested, for a family whose models can also see."""
        if not self.prefix:
            return self.config
        text = self.config | {"model_type": f"{self.model_type}_text"}
        return {"model_type": self.model_type, "text_config": text}

    def fixed_tensors(self) -> dict[str, np.ndarray]:
        """Those that are no parameter, with the values that the config takes them to have."""
        return {}

    def has(self, layer: int, role: str) -> bool:
        return any(f"blk.{layer}.{role}{kind}" in self.tensors for kind in (".weight", ""))

    def width(self, role: str) -> int:
        """The inputs of the first layer's such matrix."""
        layer = next((n for n in range(self.count) if self.has(n, role)), 0)
        return self.tensors[f"blk.{layer}.{role}.weight"].shape[-1]

    def parameters(self) -> Iterator[Parameter]:
        fixed = self.fixed_tensors()
        for name, stored in self.tensors.items():
            inside = _LAYER.fullmatch(name)
            # A layer beyond the model's own predicts further tokens.
            if (
                name.startswith(_UNUSED)
                or name in fixed
                or (inside and int(inside[1]) >= self.count)
            ):
                continue
            role, _, kind = (inside[2] if inside else name).partition(".")
            found, prefix = None, self.prefix
            if inside:
                found = self.in_layer(int(inside[1]), role, kind, stored)
                prefix += f"{self.layers}.{inside[1]}."
            elif role in self.outside and kind in ("weight", "bias"):
                found = [Parameter(f"{self.outside[role]}.{kind}", stored)]
            if found is None:
                raise NotImplementedError(f"the tensor {name}")
            yield from (replace(each, name=prefix + each.name) for each in found)

    def in_layer(self, layer: int, role: str, kind: str, stored: Stored) -> list[Parameter] | None:
        """Of the tensor `blk.LAYER.ROLE.KIND`, named as within the layer. None if it is unknown."""
        if kind not in ("weight", "bias"):
            return None
        if role in self.modules:
            return [Parameter(f"{self.modules[role]}.{kind}", stored)]
        if role in ("attn_q", "attn_k", "attn_v", "attn_qkv"):
            return self._attention(layer, role.removeprefix("attn_"), kind, stored)
        if not (named := re.fullmatch(r"ffn_(gate|up|down|gate_up)_exps", role)):
            return None
        parts = [
            Parameter(f"{self.experts}.{self.projections[part]}.{kind}", stored, stacked=True)
            for part in named[1].split("_")
        ]
        if len(parts) == 1:
            return parts
        return [*map(Parameter.select, parts, np.arange(stored.shape[1]).reshape(2, -1))]

    def key_heads(self, layer: int) -> tuple[int, int]:
        """How many a layer has, and the size of each."""
        return self.config["num_key_value_heads"], self.config["head_dim"]

    def _attention(self, layer: int, letters: str, kind: str, stored: Stored) -> list[Parameter]:
        found, start, (key_heads, head) = [], 0, self.key_heads(layer)
        query_heads = self.config["num_attention_heads"] * self.query_parts
        for letter in letters:
            rows = start + np.arange((query_heads if letter == "q" else key_heads) * head)
            start += len(rows)
            if self.pairs_rope_neighbours and letter != "v":
                # llama.cpp's RoPE turns neighbours together, and mlx-lm's the two halves of a head.
                rows = rows.reshape(-1, head // 2, 2).swapaxes(1, 2).ravel()
            found.append(Parameter(f"{self.attention}.{letter}_proj.{kind}", stored).select(rows))
        if start != stored.shape[0]:
            raise ValueError(f"{stored.name} is larger than the metadata says")
        return found
