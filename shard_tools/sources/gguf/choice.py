"""Which of the GGUF files in a folder or repository a name means."""

import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from ...errors import ShardError
from ..folder import Source

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANT = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3})+|B?F16|F32|MXFP4(?:_MOE)?)(?![a-z0-9])",
    re.IGNORECASE,
)
# What publishers put beside a model: its vision tower, calibration data and draft heads.
_COMPANION = re.compile(r"mmproj|^(mtp|eagle3)-|imatrix$", re.IGNORECASE)
_HASH = re.compile(r"(sha256.)?[0-9a-f]{64}")  # How Ollama and the HF cache name a file.


def stem(file: str) -> str:
    """The name that a file shares with the other parts of its model."""
    return re.sub(r"(?i)\.gguf$", "", _PART.sub("", PurePosixPath(file).name))


def quant(file: str) -> str:
    """What follows the colon in `org/name:QUANT`."""
    found = _QUANT.findall(stem(file)) or _QUANT.findall(file)
    return found[-1].upper() if found else stem(file)


def title(origin: Source, file: str, metadata: dict[str, Any]) -> str:
    """What the model is called, and what is made from it is stored under."""
    if origin.revision:
        return f"{origin.name}:{quant(file)}"
    if not _HASH.fullmatch(file):
        return stem(file)
    name = metadata.get("general.name") or metadata.get("general.architecture", "")
    return re.sub(r"[^\w.]+", "-", str(name)).strip(".-")[:64] or file


def titles(path: Path) -> list[str]:
    """Of the GGUF models that a local path means, even a file that has been deleted."""
    with suppress(OSError, ShardError, ImportError):
        if path.is_dir():
            origin = Source(path)
            return [*map(stem, _models(origin))] if is_only_gguf(origin) else []
        if _HASH.fullmatch(path.name):
            from .header import parse_header

            origin = Source(path.parent)
            return [title(origin, path.name, origin.parse_start(path.name, parse_header).metadata)]
    return [stem(path.name)] if path.is_file() or path.suffix.lower() == ".gguf" else []


def parts(origin: Source, file: str) -> list[str]:
    """Every file of the model that `file` belongs to, in order."""
    if not (part := _PART.search(file)):
        return [file]
    files = [_PART.sub(rf"-{i + 1:05}-of-\2", file) for i in range(max(1, int(part[2])))]
    if missing := next((name for name in files if name not in origin.names), None):
        raise ShardError(
            f"{missing} is missing from {origin.name}. A split GGUF model needs all of its "
            f"{len(files)} files in one folder."
        )
    return files


def is_only_gguf(origin: Source) -> bool:
    return not (origin.sharded or origin.stock_files()) and bool(_models(origin))


def choose(origin: Source, wanted: str | None) -> str:
    """`wanted` is a quantisation or a file's name. Without it there must be one model only."""
    if wanted in origin.names:
        return wanted
    found = models = _models(origin)
    if not models:
        raise ShardError(f"{origin.name} has no GGUF model. Check the name, or drop :{wanted}.")
    if wanted and wanted.lower() != "latest":  # Ollama adds this tag to a name that has none.
        asked = stem(wanted).upper()
        found = [m for m in models if asked in (quant(m), stem(m).upper())]
        found = found or [m for m in models if quant(m) == f"UD-{asked}"]
    if len(found) == 1:
        return found[0]
    options = found or models
    if origin.revision and len({*map(quant, options)}) == len(options):
        options = [*map(quant, options)]
    example = f"{origin.name}{':' if origin.revision else '/'}{options[0]}"
    problem = "holds several GGUF files" if found else f"has no {wanted}"
    raise ShardError(
        f"{origin.name} {problem}. Name one of {', '.join(options)}, as in `{example}`."
    )


def four_bit_files(origin: Source) -> list[str]:
    """Names for the files in a repository whose experts mep keeps at 4 bits, smallest first."""
    present = {*map(quant, _models(origin))} if origin.revision else set()
    return [f"{origin.name}:{name}" for name in ("Q4_K_S", "Q4_0", "Q4_K_M") if name in present]


def _models(origin: Source) -> list[str]:
    """One file of each."""
    files = {
        _PART.sub("", name): name
        for name in reversed(origin.names)
        if name.lower().endswith(".gguf")
        and not stem(name).startswith(".")
        and not _COMPANION.search(stem(name))
    }
    return sorted(files.values())
