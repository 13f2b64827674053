"""Where a model's files come from: a folder here, or (see hub.py) a hub repository."""

import json
import os
import re
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

from ..errors import ShardError
from ..files import checksum, fingerprint
from ..formats import manifest
from ..formats.tensorfile import Tensor, parse_header

JOURNAL = ".mep-split"
INDEX = "model.safetensors.index.json"
PROFILE = manifest.PROFILE
# What travels with the weights.
SMALL = (
    *("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", PROFILE),
    *("README.md", "LICEN[CS]E*", "NOTICE*", "USE_POLICY*", "USAGE_POLICY*"),
)
Stamp = tuple[int, int, int]  # A file's size, and when its data and its inode last changed.
T = TypeVar("T")
# Takes a file's name, its size, and a function that reads so many bytes at an offset.
Parser = Callable[[str, int, Callable[[int, int], bytes]], T]
_NAME = re.compile(
    r"(?P<host>(?:\w+://)?(?:git@|www\.)?(?:huggingface\.co|hf\.co)[/:]|hf://)?(?:(?<=/)models/)?"
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*?)(?:\.git)?(?P<rest>[/@:?#].*)?",
    re.ASCII,
)
_REVISION = re.compile(r"(?:@|/(?:tree|blob|resolve|commit)/)(refs/(?:pr|convert)/[^/?#]+|[^/?#]+)")
_GGUF_PATH = re.compile(r"(?:/(?:blob|resolve)/[^/]+)?/(.+\.gguf)(?:\?.*)?", re.IGNORECASE)
# The README's models, by the names that the `mep` command takes for them.
SHORT_NAMES = {
    "gpt-oss": "mlx-community/gpt-oss-20b-MXFP4-Q4",
    "gemma4": "mlx-community/gemma-4-26b-a4b-it-4bit",
    "qwen3": "mlx-community/Qwen3-30B-A3B-4bit",
    "nemotron3": "mlx-community/NVIDIA-Nemotron-3-Nano-30B-A3B-4bit",
    "qwen3.6": "mlx-community/Qwen3.6-35B-A3B-4bit",
    "qwen3-next": "mlx-community/Qwen3-Next-80B-A3B-Instruct-4bit",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}


def stamp(fd: int) -> Stamp:
    status = os.fstat(fd)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def sample(fd: int) -> str:
    """A checksum of 32 pages from all over a file."""
    size = os.fstat(fd).st_size
    return checksum(os.pread(fd, 4096, size * i // 32) for i in range(32))


def place_of(path: Path) -> str:
    """Ends a local model's name in mep's cache, since two folders may hold models of one name."""
    folder = path if path.is_dir() else path.parent
    return f"@in-{fingerprint(str(folder.resolve()))[:8]}"


class Source:
    """A model in a folder."""

    revision: str | None = None

    def __init__(self, folder: Path):
        self.folder = folder
        self.name = str(folder)
        self.names = sorted(os.listdir(folder))
        self.stamps: dict[str, tuple[Stamp, str]] = {}  # Of each file when its header was read.

    @property
    def sharded(self) -> bool:
        return manifest.NAME in self.names

    @property
    def short_name(self) -> str:
        """What may be shown to others: never a path of this machine."""
        cached = re.search(r"models--([^/]+)--([^/]+)/snapshots/", self.name)
        return "/".join(cached.groups()) if cached else self.folder.name

    def stored_in(self, home: Path, mark: str) -> Path:
        """The folder for something that is made from it. 0.1.0 named those without a place."""
        name = self.short_name.replace("/", "--")
        has_place = not (self.revision or os.path.exists(home / f"{name}@{mark}"))
        return home / f"{name}{place_of(Path(self.name)) if has_place else ''}@{mark}"

    def small_files(self) -> list[str]:
        return [
            name
            for name in self.names
            if "/" not in name and name[0] != "." and any(fnmatch(name, p) for p in SMALL)
        ]

    def stock_files(self) -> list[str]:
        return [n for n in self.names if "/" not in n and fnmatch(n, "model*.safetensors")]

    def weight_files(self) -> list[str]:
        if not (files := self.stock_files()):
            raise ShardError(self.why_no_model())
        # Conversions often keep a stale index. Then the files' own numbering is what counts.
        if (indexed := self._indexed_files()) and indexed <= set(files):
            return sorted(indexed)
        for name in files:
            if part := re.fullmatch(r"model-(\d+)-of-(\d+)\.safetensors", name):
                numbered = [n for n in files if n.endswith(f"-of-{part[2]}.safetensors")]
                wanted = (f"model-{i + 1:0{len(part[1])}}-of-{part[2]}" for i in range(10**5))
                if len(numbered) < int(part[2]):
                    missing = next(n for n in wanted if f"{n}.safetensors" not in files)
                    raise ShardError(
                        f"{missing}.safetensors is missing from {self.name}. Download it again."
                    )
        return files

    def _indexed_files(self) -> set[str]:
        try:
            return (
                set(self.read_json(INDEX)["weight_map"].values()) if INDEX in self.names else set()
            )
        except (ShardError, OSError, KeyError, AttributeError, TypeError):
            return set()

    def why_no_model(self) -> str:
        if any(name.endswith(".gguf") for name in self.names):
            return f"{self.name} holds GGUF files. Use the model's safetensors or MLX version."
        if JOURNAL in self.names or manifest.TRUNK in self.names:
            return (
                f"{self.name} has shards but no {manifest.NAME}: splitting or publishing it did "
                "not finish. Run the same `mep shard` command again."
            )
        if "adapter_config.json" in self.names:
            return (
                f"{self.name} is an adapter, not a whole model. Name the model that it was trained "
                f"on, and add --adapter mine={self.name}."
            )
        if any(fnmatch(name, "pytorch_model*.bin") for name in self.names):
            return (
                f"The weights of {self.name} are pickles, which could run code. Save the model "
                "again with transformers, which writes safetensors."
            )
        lacks = "model*.safetensors" if "config.json" in self.names else "config.json"
        return f"{self.name} has no {lacks}. Name a model in safetensors format, or a GGUF file."

    def local(self, file: str) -> Path | None:
        """The file's path, or None if it has to be fetched."""
        return self.folder / file

    def size(self, file: str) -> int:
        return (self.folder / file).stat().st_size

    def identity(self, file: str) -> str:
        """Changes whenever the file's contents do. Reading them all would take minutes, so it goes
        by where the file is, its size and time, and samples."""
        with (self.folder / file).open("rb", buffering=0) as stream:
            return fingerprint([self.name, self.version_1_identity(file), sample(stream.fileno())])

    def version_1_identity(self, file: str) -> str:
        """What conversations and shards of format version 1 know the file by."""
        status = (self.folder / file).stat()
        return fingerprint([file, status.st_size, status.st_mtime_ns])

    def header(self, file: str) -> dict[str, Tensor]:
        return self.parse_start(file, parse_header)

    def parse_start(self, file: str, parse: Parser[T]) -> T:
        """What `parse` makes of the file's header."""
        path = self.local(file)
        assert path
        with path.open("rb", buffering=0) as stream:
            fd = stream.fileno()
            self.stamps[file] = stamp(fd), sample(fd)
            return parse(file, os.fstat(fd).st_size, lambda at, n: os.pread(fd, n, at))

    def download(self, files: list[str]) -> None:
        """Make `files` local."""

    def read_json(self, file: str) -> dict:
        try:
            value = json.loads((self.folder / file).read_bytes())
            if not isinstance(value, dict):
                raise ValueError("not a JSON object")
        except ValueError as error:
            raise ShardError(f"{file} in {self.name} is damaged ({error}). Restore it.") from error
        return value


def split_choice(text: str) -> tuple[str, str | None]:
    """A hub name without the GGUF file that it names, and that file or its quantisation."""
    text = text.strip().rstrip("/")
    name = _NAME.fullmatch(text)
    if not name or not (rest := name["rest"]):
        return text, None
    repo = text.removesuffix(rest)
    if rest[0] in ":@" and ":" in rest:
        revision, _, wanted = rest.partition(":")
        return repo + revision, wanted or None
    if file := _GGUF_PATH.fullmatch(rest):
        return repo + rest[: file.start(1) - 1], unquote(file[1])
    return text, None


def parse_name(model: str | os.PathLike[str]) -> Path | tuple[str, str | None]:
    """A folder, a GGUF file, or a repository and the revision that its URL named."""
    text = os.fspath(model)
    path = Path(os.path.expanduser(text))
    if text and path.is_dir():
        return path.resolve()
    if path.is_file():
        with path.open("rb") as file:
            has_magic = file.read(4) == b"GGUF"  # Ollama's files have no suffix.
        if has_magic or path.suffix.lower() == ".gguf":
            # A link keeps its own name, by which the other parts of a split model are found.
            return path.parent.resolve() / path.name
        raise ShardError(
            f"{text} is a file, and not in GGUF format. Name the model's folder: "
            f"{path.absolute().parent}"
        )
    name = _NAME.fullmatch(split_choice(text)[0]) if isinstance(model, str) else None
    if path.suffix.lower() == ".gguf" and (not name or Path(path.parts[0]).is_dir()):
        raise ShardError(f"There is no file {text}. Check the path, and that its drive is mounted.")
    if name:
        repo, rest = name["repo"], name["rest"] or ""
        if name["host"] and repo.startswith(("datasets/", "spaces/")):
            raise ShardError(f"{text} is not a model's repository. Name one as org/name.")
        if (revision := _REVISION.match(rest)) or name["host"] or not rest:
            return repo, unquote(revision[1]) if revision else None
    bare = text.strip().lower()
    likely = [
        repo
        for repo in SHORT_NAMES.values()
        if len(bare) > 2 and bare in repo.partition("/")[2].lower()
    ]
    hint = f" Did you mean {likely[0]}?" if likely else ""
    if re.fullmatch(r"[\w.-]+:[\w.-]+", bare):
        hint = f" If it is Ollama's, name the file that `ollama show --modelfile {bare}` gives."
    if not likely and "/" not in bare:
        hint += f" `mep list` shows your models, and these can be named: {', '.join(SHORT_NAMES)}."
    raise ShardError(f"{text!r} is neither a folder nor a hub repository (org/name).{hint}")
