"""The tokenizer's files and the sampling defaults, from a GGUF file's metadata."""

from typing import Any

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

# A file only names the rule that cuts text into words before merging. These are the rules.
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACE = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_case(suffix: str, digits: str) -> str:
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACE}"


def _gpt4(letters: str, digits: str) -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACE}"


_RULES = {
    **dict.fromkeys(["gpt-2", "mpt", "olmo"], (_GPT2,)),
    **dict.fromkeys(["refact", "starcoder", "smollm"], (r"\p{N}", _GPT2)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], (_gpt4(r"\p{L}", r"\p{N}"),)),
    **dict.fromkeys(["llama-bpe", "dbrx"], (_gpt4(r"\p{L}", r"\p{N}{1,3}"),)),
    "qwen35": (_gpt4(r"\p{L}\p{M}", r"\p{N}"),),
    "gpt-4o": (_by_case(f"{_SUFFIX}?", r"\p{N}{1,3}"),),
    **dict.fromkeys(["pixtral", "tekken"], (_by_case("", r"\p{N}"),)),
}
# With these rules a word that is in the vocabulary is taken whole, and a text starts with a token.
_WHOLE_WORDS = ("llama-bpe", "pixtral", "tekken")
# This one cuts nothing. It merges characters, with "▁" for a space, and spells the rest in bytes.
_GEMMA = "gemma4"
# The metadata has room for one end token, and these models have several. llama.cpp knows the
# others by their text too.
_ENDS = {"<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|return|>", "<|call|>"}
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class Vocabulary:
    """Raises NotImplementedError for another kind of tokenizer, and KeyError for what it lacks."""

    def __init__(self, metadata: dict[str, Any], usual_rule: str, ends: tuple[str, ...] = ()):
        self._metadata, self._ends = metadata, _ENDS | {*ends}
        self.chat_template: str | None = metadata.get("tokenizer.chat_template") or None
        if (kind := metadata["tokenizer.ggml.model"]) not in ("gpt2", _GEMMA):
            raise NotImplementedError(f"a tokenizer of the kind {kind!r}")
        rule = _GEMMA if kind == _GEMMA else self._get("pre", "default")
        self._rule = usual_rule if rule == "default" else rule
        if self._rule not in (*_RULES, _GEMMA):
            raise NotImplementedError(f"the pre-tokenizer {rule!r}")
        tokens = metadata["tokenizer.ggml.tokens"]
        self._types = self._get("token_type", [TokenType.NORMAL] * len(tokens))
        # The converter pads the vocabulary to the embedding's length.
        used = max(i for i, kind in enumerate(self._types) if kind != TokenType.UNUSED)
        self._tokens: list[str] = tokens[: used + 1]

    def _get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)

    def _token(self, role: str) -> str | None:
        number = self._get(f"{role}_token_id", -1)
        return self._tokens[number] if 0 <= number < len(self._tokens) else None

    def tokenizer(self) -> Tokenizer:
        ids = {token: number for number, token in enumerate(self._tokens)}
        pairs = (merge.partition(" ") for merge in self._get("merges", []))
        merges = [(a, b) for a, _, b in pairs if a in ids and b in ids and a + b in ids]
        tokenizer = (self._of_characters if self._rule == _GEMMA else self._of_bytes)(ids, merges)
        tokenizer.add_tokens(
            [
                AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False)
                for token, kind in zip(self._tokens, self._types)
                if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
            ]
        )
        # Gemma needs it, and its first files said otherwise by mistake.
        starts = self._rule == _GEMMA or self._get("add_bos_token", self._rule in _WHOLE_WORDS)
        if starts and (bos := self._token("bos")):
            first = {"id": "bos", "ids": [ids[bos]], "tokens": [bos]}
            tokenizer.post_processor = processors.TemplateProcessing(
                single="bos $A", special_tokens=[first]
            )
        return tokenizer

    def _of_bytes(self, ids: dict[str, int], merges: list[tuple[str, str]]) -> Tokenizer:
        tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=self._rule in _WHOLE_WORDS))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                *(pre_tokenizers.Split(Regex(rule), "isolated") for rule in _RULES[self._rule]),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _of_characters(self, ids: dict[str, int], merges: list[tuple[str, str]]) -> Tokenizer:
        unknown = self._token("unknown")
        tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        )
        return tokenizer

    def tokenizer_config(self) -> dict[str, Any]:
        return {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "chat_template": self.chat_template,
            **{key: self._token(role) for role, key in _ROLES.items()},
        }

    def generation_config(self) -> dict[str, Any]:
        named = self._ends | {self._token(role) for role in ("eos", "eot", "eom")}
        ends = {number for number, token in enumerate(self._tokens) if token in named}
        sampling = {
            ours: self._metadata[key]
            for theirs, ours in _SAMPLING.items()
            if (key := f"general.sampling.{theirs}") in self._metadata
        }
        return {
            "eos_token_id": sorted(ends | {*self._get("eos_token_ids", [])}),
            **({"do_sample": True, **sampling} if sampling else {}),
        }
