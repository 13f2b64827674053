"""A GGUF model as a source: its weights stay where they are, and its small files are written."""

import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from ... import report
from ...errors import Damaged, ShardError
from ...files import cache_home, fingerprint, saving, write_bytes
from ..folder import Source
from . import choice, families
from .header import AGAIN, parse_header
from .tokenizer import Vocabulary
from .weights import Weights

VERSION = 1  # Of the conversion. Raising it has everything that was made from a GGUF made again.
SmallFiles = dict[str, Callable[[], str]]


class GgufSource(Source):
    """`origin` holds the GGUF files, and `folder` the config and tokenizer that they describe."""

    def __init__(self, origin: Source, files: list[str], title: str, small: SmallFiles):
        self._origin, self._files, self._title = origin, files, title
        self.name = title if origin.revision else str(origin.folder / files[0])
        self.revision, self.stamps, self.names = origin.revision, origin.stamps, sorted(small)
        mark = fingerprint([self.identity(file) for file in files])[:12]
        with saving("A GGUF file's tokenizer"):
            self._write(small, self.stored_in(cache_home() / "gguf", mark))
            return
        self._temporary = tempfile.TemporaryDirectory()
        self._write(small, Path(self._temporary.name))

    def _write(self, small: SmallFiles, folder: Path) -> None:
        for name, text in small.items():
            path = folder / name
            # An earlier mep may have read the metadata otherwise. Only the config is quick to make.
            if not path.exists() or (name == "config.json" and path.read_text() != text()):
                write_bytes(path, text().encode())
        self.folder = folder

    @property
    def short_name(self) -> str:
        return self._title

    def weight_files(self) -> list[str]:
        return self._files

    def local(self, file: str) -> Path | None:
        return self._origin.local(file)

    def size(self, file: str) -> int:
        return self._origin.size(file)

    def identity(self, file: str) -> str:
        return fingerprint([VERSION, self._origin.identity(file)])

    version_1_identity = identity

    def download(self, files: list[str]) -> None:
        self._origin.download(files)


def open_gguf(origin: Source, file: str) -> tuple[GgufSource, Weights]:
    """From the headers alone. `file` may be any part of a split model."""
    files = choice.parts(origin, file)
    headers = [origin.parse_start(name, parse_header) for name in files]
    metadata = headers[0].metadata
    tensors = {tensor.name: tensor for header in headers for tensor in header.tensors}
    if (count := metadata.get("split.count") or 1) != len(files):
        raise ShardError(
            f"{file} is one of {count} parts of a model, and is not named so. Give the parts back "
            "their names, which end like -00001-of-00002.gguf."
        )
    if metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise Damaged(f"The parts of {file} don't belong together. {AGAIN}")
    kind = families.family_of(file, metadata)
    try:
        family = kind(metadata, tensors)
        fixed = [(tensors[name], values) for name, values in family.fixed_tensors().items()]
        weights = Weights(family.parameters(), fixed)
        vocabulary = Vocabulary(metadata, family.pre_tokenizer, family.end_tokens)
        licence = ModelCardData(license=metadata.get("general.license"))
        small: SmallFiles = {
            "config.json": lambda: json.dumps(_finished(family, weights)),
            "tokenizer.json": lambda: vocabulary.tokenizer().to_str(),
            "tokenizer_config.json": lambda: json.dumps(vocabulary.tokenizer_config()),
            "generation_config.json": lambda: json.dumps(vocabulary.generation_config()),
            "README.md": lambda: f"---\n{licence.to_yaml()}\n---\n",
        }
        source = GgufSource(origin, files, choice.title(origin, file, metadata), small)
    except NotImplementedError as error:
        raise ShardError(
            f"{file} has {error}, which mep can't read. Use another GGUF file of the model, or "
            "its safetensors or MLX version."
        ) from error
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise Damaged(f"{file} is not a whole {kind.model_type} model: {cause}. {AGAIN}") from error
    if not vocabulary.chat_template:
        report.warn(
            f"{file} has no chat template, so replies may be poor. Run `mep shard`, and put the "
            "model's chat_template.jinja beside the shards."
        )
    _warn_of_growth(origin, file, weights)
    return source, weights


def _warn_of_growth(origin: Source, file: str, weights: Weights) -> None:
    """People pick a file of few bits to save memory, and in mep it does the opposite."""
    if not (growth := weights.growth()):
        return
    types, before, after = growth
    better = choice.four_bit_files(origin) or ["a Q4_K_S or Q4_K_M file"]
    report.warn(
        f"This file saves less memory than its size suggests. MLX has no format like "
        f"{' or '.join(types)}, so its experts grow from {before:.1f} to {after:.1f} bits a "
        f"weight. Pick {' or '.join(better)} instead: Q4_K and Q4_0 take 5 bits, and are more "
        "accurate. The model's MLX version is smaller still, with 4.5 at 4 bits and 3.5 at 3."
    )


def _finished(family: families.Family, weights: Weights) -> dict[str, Any]:
    # Without a version, transformers suspects any large tokenizer of a fault of Mistral's.
    outer: dict[str, Any] = {"model_type": family.model_type, "transformers_version": "5.0.0"}
    outer["torch_dtype"] = "float32" if weights.dtype == "F32" else "bfloat16"
    if formats := weights.formats:
        # Each module is named. mlx-lm would guess its format, and crash if the sizes are wrong.
        table = {path: each._asdict() for path, each in formats.items()}
        outer["quantization"] = statistics.mode(formats.values())._asdict() | table
    return outer | family.whole_config()
