"""The small files that belong to a model: its config, tokenizer, licence and own code.

A model's folder often holds other things too, such as notes, training data and scripts. So these
files are known by name, and no other is copied into shards or published.
"""

import json
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

_CONFIGS = (
    *("config.json", "generation_config.json", "tokenizer_config.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
_VOCABULARY = (
    *("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", "tokenizer.model"),
    *("spiece.model", "sentencepiece*.model", "tiktoken.model", "*.tiktoken"),
)
_TOKENIZER = (
    *_VOCABULARY,
    *("special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json"),
)
_LICENCE = re.compile(
    r"(licen[cs]e([-_](model|code|apache|mit))?|notice|us(ag)?e_policy)(\.md|\.txt)?", re.IGNORECASE
)
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w*)\s+import\s+([\w, ]*)", re.MULTILINE)
# Where transformers records the folder that it loaded a model from.
_ORIGIN_KEYS = ("_name_or_path", "name_or_path")


def needed(folder: Path) -> list[str]:
    """The files that loading the model reads."""
    present = {path.name for path in folder.iterdir() if path.is_file() and path.name[0] != "."}
    known = {n for n in present if any(fnmatchcase(n, p) for p in (*_CONFIGS, *_TOKENIZER))}
    return sorted(known | _own_code(folder, present))


def licences(folder: Path) -> list[str]:
    return sorted(p.name for p in folder.iterdir() if _LICENCE.fullmatch(p.name) and p.is_file())


def has_tokenizer(folder: Path) -> bool:
    return any(fnmatchcase(name, pattern) for name in needed(folder) for pattern in _VOCABULARY)


def without_local_paths(name: str, data: bytes) -> bytes:
    """A file as it may be published."""
    if name in _CONFIGS and b"name_or_path" in data:
        with suppress(ValueError):
            config = json.loads(
                data, object_pairs_hook=lambda pairs: dict(filter(_is_not_origin, pairs))
            )
            return json.dumps(config, indent=2).encode()
    return data


def _is_not_origin(pair: tuple[str, object]) -> bool:
    return pair[0] not in _ORIGIN_KEYS


def _own_code(folder: Path, present: set[str]) -> set[str]:
    """The modules that the configs name, and those that they import."""
    wanted = {module for name in present & {*_CONFIGS} for module in _named_modules(folder / name)}
    found: set[str] = set()
    while new := wanted & present - found:
        found |= new
        for name in new:
            code = (folder / name).read_text(errors="replace")
            for module, members in _RELATIVE_IMPORT.findall(code):
                wanted |= {f"{each}.py" for each in re.findall(r"\w+", module or members)}
    return found


def _named_modules(path: Path) -> list[str]:
    """mlx-lm's `model_file`, and the module of each `module.Class` in transformers' `auto_map`."""
    try:
        config = json.loads(path.read_bytes())
        modules = re.findall(r'(\w+)\.\w+"', json.dumps(config.get("auto_map")))
    except (ValueError, AttributeError):
        return []
    return [*(f"{module}.py" for module in modules), str(config.get("model_file"))]
