"""`mep.json`, the catalog of a sharded model. docs/format.md describes it."""

import json
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ..errors import ShardError
from ..files import checksum, fingerprint, write_bytes
from .catalog import Blob, Catalog, Extent, Layer, Layout, Quantization, cut
from .tensorfile import Spec
from .tower import Tower

NAME = "mep.json"
VERSION = 1
TRUNK = "trunk.safetensors"
PROFILE = "profile.npz"


class Place(NamedTuple):
    """Where an expert's tensors start, back to back."""

    file: str
    offset: int
    checksum: str


class TrunkFile(NamedTuple):
    file: str
    offset: int  # Where the data starts.
    checksums: list[str]  # Of each block of the file, header included.


@dataclass
class Manifest(Catalog):
    source: dict[str, Any]
    recipe: str
    trunk: list[Spec]
    trunk_file: TrunkFile
    layers: list[Layer]
    places: list[list[Place | None]]
    lossy: tuple[str, ...] = ()
    companions: dict[str, str] = field(default_factory=dict)  # Config and tokenizer checksums.
    profile: str | None = None  # The checksum of a profile that is meant to be published.
    tower: Tower = field(default_factory=dict)

    def __post_init__(self) -> None:
        file, self.trunk_padding, checksums = self.trunk_file
        blocks = cut([Extent(file, 0, self.trunk_padding + self.trunk_bytes)])
        self.trunk_blocks = [Blob(b.extents, c) for b, c in zip(blocks, checksums, strict=True)]

    def expert(self, layer: int, expert: int) -> Blob:
        place, layout = self.places[layer][expert], self.layers[layer].layouts[expert]
        assert place and layout
        return Blob([Extent(place.file, place.offset, layout.nbytes)], place.checksum)

    def files(self) -> list[str]:
        shards = {place.file: None for row in self.places for place in row if place}
        tower = {blob.extents[0].file: None for blob in self.tower.values()}
        return [self.trunk_file.file, *tower, *shards]

    def changed_companions(self, folder: Path) -> list[str]:
        return [n for n, stored in self.companions.items() if not _matches(folder / n, stored)]

    def lists_profile(self, folder: Path) -> bool:
        """Any other profile in the folder may hold private use."""
        return bool(self.profile and _matches(folder / PROFILE, self.profile))

    def save(self, folder: Path) -> None:
        write_bytes(folder / NAME, self.encode())

    def encode(self) -> bytes:
        layouts = list(dict.fromkeys(x for layer in self.layers for x in layer.layouts if x))
        layers = [
            {
                "path": layer.path,
                "experts": [
                    {**place._asdict(), "layout": layouts.index(layout)}
                    if place and layout
                    else None
                    for place, layout in zip(places, layer.layouts)
                ],
            }
            for layer, places in zip(self.layers, self.places)
        ]
        tower = [
            {"tensor": vars(spec), "file": file, "offset": offset, "checksum": stored}
            for spec, (((file, offset, _),), stored) in self.tower.items()
        ]
        body = {
            "format": "mep",
            "version": VERSION,
            "source": self.source,
            "recipe": self.recipe,
            "lossy": self.lossy,
            "companions": self.companions,
            **({"profile": self.profile} if self.profile else {}),
            "trunk": {**self.trunk_file._asdict(), "tensors": [vars(s) for s in self.trunk]},
            **({"tower": tower} if tower else {}),
            "layouts": [
                {
                    "tensors": [vars(spec) for spec in layout.tensors],
                    "quantization": {name: q._asdict() for name, q in layout.quantization},
                }
                for layout in layouts
            ],
            "layers": layers,
        }
        return json.dumps({**body, "checksum": fingerprint(body)}, separators=(",", ":")).encode()

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        path = folder / NAME
        try:
            body = json.loads(path.read_bytes())
            if body["version"] > VERSION:
                raise ShardError(
                    f"{path} has format version {body['version']}, newer than this mep's "
                    f"{VERSION}. Upgrade mlx-expert-pager."
                )
            stored = body.pop("checksum")
            manifest = cls._parse(body)
            # Swapping two tensors' names would pass every other check and give wrong text.
            if stored != fingerprint(body):
                raise ValueError("it does not match its checksum")
            return manifest
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ShardError(
                f"The manifest {path} is damaged: {cause}. Download or shard the model again."
            ) from error

    @classmethod
    def _parse(cls, body: dict[str, Any]) -> "Manifest":
        layouts = [
            Layout(
                tuple(Spec.checked(**spec) for spec in entry["tensors"]),
                tuple((name, Quantization(**q)) for name, q in entry["quantization"].items()),
            )
            for entry in body["layouts"]
        ]
        layers, places = [], []
        for layer in body["layers"]:
            experts = layer["experts"]
            if not any(experts):
                raise ValueError(f"{layer['path']} has no experts")
            layers.append(Layer(layer["path"], [e and layouts[e["layout"]] for e in experts]))
            places.append([e and Place(*_location(e), e["checksum"]) for e in experts])
        trunk = body["trunk"]
        specs = [Spec.checked(**spec) for spec in trunk["tensors"]]
        if not layers or sum(s.nbytes for s in specs) + trunk["offset"] > 2**40:
            raise ValueError("it describes no possible model")
        trunk_file = TrunkFile(*_location(trunk), trunk["checksums"])
        companions = dict(body.get("companions", {}))
        for name in companions:
            _location({"file": name, "offset": 0})
        tower = {}
        for entry in body.get("tower", ()):
            spec = Spec.checked(**entry["tensor"])
            tower[spec] = Blob([Extent(*_location(entry), spec.nbytes)], entry["checksum"])
        parts = specs, trunk_file, layers, places, tuple(body["lossy"]), companions
        return cls(body["source"], body["recipe"], *parts, body.get("profile"), tower)


def _matches(path: Path, stored: str) -> bool:
    return path.is_file() and checksum([path.read_bytes()]) == stored


def _location(entry: dict[str, Any]) -> tuple[str, int]:
    file, offset = entry["file"], entry["offset"]
    path = PurePosixPath(file)
    if path.is_absolute() or ".." in path.parts or "\0" in file:
        raise ValueError(f"the path {file!r} leaves the model's folder")
    if type(offset) is not int or not 0 <= offset < 2**60:
        raise ValueError(f"{file} has an impossible offset")
    return file, offset
