"""A tower in its file, which llama.cpp calls a projector, and what it makes of a picture."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import InvalidValueError, UnsupportedError
from trueno.graph.builder import ComputeGraph
from trueno.graph.handle import NodeId
from trueno.graph.value import Resident
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.files.reading import Settings, blaming, quoted
from trueno.llm.models.network import Blueprint, check_tensors
from trueno.llm.models.trace import BothWays, Description, Trace
from trueno.llm.vision.catalog import TOWERS
from trueno.llm.vision.net import TowerNet, merge_of, patch_order
from trueno.llm.vision.pictures import Picture, Size
from trueno.llm.vision.tower import ROW, Fit, Tower, token_side
from trueno.quant.host import Shape

#: By default, a picture has no more tokens than this, even if its model allows them.
DEFAULT_IMAGE_TOKENS = 4096
NO_PROJECTOR = "it has no tower; if its projector is a file elsewhere, name that with projector="
_REMEMBERED_SIZES = 4096
#: The tensors for sound, and a copy of a token's embedding that the text model has too.
_SPARE = ("a.", "mm.a.", "v.token_embd.")

Pixels = NDArray[np.uint8]


class TowerBlueprint:
    """What a tower is made of, found by running its forward pass once without any weights."""

    def __init__(self, metadata: Mapping[str, Any], shapes: Mapping[str, Shape]) -> None:
        keys = {
            key.removeprefix("clip.").removeprefix("vision."): value
            for key, value in metadata.items()
            if key.startswith("clip.")
        }
        self.tower = _tower_named(keys.get("projector_type"))
        self.settings = Settings(self.tower.defaults | keys)
        self._model = Description(self.settings, 0, 0, shapes.__contains__, {}, shapes=shapes)
        self.patch_size, self.merge = self.settings.count("patch_size"), merge_of(self.settings)
        self._mean, self._spread = (_per_colour(self.settings, key) for key in ("mean", "std"))

        trace = Trace(ComputeGraph(), self._model)
        rows = self._run(trace, Size(self.merge, self.merge))
        #: The values in a row. After a token's embedding may come more, for the first layers.
        self.row_size = rows.shape[-1]
        self.weights, self.shapes = trace.weights, trace.shapes
        if unused := check_tensors(trace.shapes, shapes, (*_SPARE, *trace.spare)):
            raise UnsupportedError(
                f"tensor {quoted(unused)} has no place in trueno's {self.tower.name} tower"
            )

    def graph(self, weights: Mapping[str, Resident], grid: Size) -> tuple[ComputeGraph, int]:
        """From "patches" to "rows", for a grid of so many patches. Also about its multiply-adds."""
        trace = Trace(ComputeGraph(), self._model, weights)
        trace.g.output("rows", self._run(trace, grid))
        return trace.g, trace.products * grid.height * grid.width

    def grid_of(self, crop: Pixels) -> Size:
        """Pixels past the last whole token are left out."""
        side = token_side(self.settings)
        return Size(*(length // side * self.merge for length in crop.shape[:2]))

    def patches(self, crop: Pixels) -> NDArray[np.float32]:
        (rows, columns), side = self.grid_of(crop), self.patch_size
        squares = crop[: rows * side, : columns * side].reshape(rows, side, columns, side, 3)
        by_patch = squares.transpose(0, 2, 4, 1, 3).reshape(rows * columns, 3, -1)
        levels = by_patch[patch_order(Size(rows, columns), self.merge)].astype(np.float32) / 255
        normalized = np.asarray((levels - self._mean) / self._spread, np.float32)
        return normalized.reshape(rows * columns, -1)

    def _run(self, trace: Trace, grid: Size) -> NodeId:
        patches = trace.g.input("patches", (grid.height * grid.width, 3 * self.patch_size**2))
        return self.tower.forward(TowerNet(trace, patches, grid))


@dataclass(frozen=True, eq=False)
class PlacedPicture:
    """A picture in a prompt."""

    picture: Picture
    fit: Fit
    #: Those of its rows, in order. Tokens of text may lie between them.
    positions: NDArray[np.intp]

    @property
    def start(self) -> int:
        return int(self.positions[0])

    @property
    def end(self) -> int:
        return int(self.positions[-1]) + 1


class Projector(TowerBlueprint):
    """The tower in a GGUF file, checked against the text model that it is to serve."""

    def __init__(self, file: GgufFile, model: Blueprint, most_tokens: int | None = None) -> None:
        self.file, self.most_tokens = file, most_tokens or DEFAULT_IMAGE_TOKENS
        with blaming(file.path):
            if file.metadata.get("general.architecture") != "clip":
                raise InvalidValueError("this is not a projector")
            super().__init__(file.metadata, {name: x.shape for name, x in file.tensors.items()})
            self._check_fits(model)
            self.both_ways: BothWays = self.tower.both_ways(self.settings)
            #: The token that the text model takes at a picture's rows, where it needs one.
            self.padding_token = self.settings.count_or_zero("trueno.padding_token")
        #: By digest. A chat brings the same pictures in every turn.
        self._sizes: dict[bytes, Size] = {}

    @property
    def tokens(self) -> tuple[str, ...]:
        return (self.tower.marker, self.tower.placeholder, *self.tower.frame_tokens)

    def fit(self, picture: Picture) -> Fit:
        if len(self._sizes) > _REMEMBERED_SIZES:
            self._sizes = {}
        size = self._sizes.get(picture.digest) or picture.measure()
        self._sizes[picture.digest] = size
        fit = self.tower.fit(self.settings, size, self.most_tokens)
        if (rows := fit.spelling.count(ROW)) > self.most_tokens:
            raise InvalidValueError(
                f"this model needs {rows} tokens for it, but image_tokens is {self.most_tokens}"
            )
        return fit

    def crops(self, picture: Picture, fit: Fit) -> list[Pixels]:
        """What the tower is run on."""
        image, method = picture.pixels(), self.settings.count_or_zero("trueno.resample")
        for size in fit.sizes:
            image = image.resize((size.width, size.height), method)
        whole, side = np.asarray(image), fit.tile
        if side is None:
            return [whole]
        corners = [
            (y, x) for y in range(0, image.height, side) for x in range(0, image.width, side)
        ]
        tiles = [whole[y : y + side, x : x + side] for y, x in corners]
        return [*tiles, np.asarray(image.resize((side, side), method))]

    def _check_fits(self, model: Blueprint) -> None:
        name, width = model.architecture.name, self.settings.count("projection_dim")
        if name not in self.tower.decoders:
            raise InvalidValueError(f"a {self.tower.name} projector does not go with {name}")
        if (width, self.row_size) != (model.width, model.picture_row_size):
            raise InvalidValueError(
                f"it is for another model: its rows have {self.row_size} values, "
                f"and this model's {model.picture_row_size}"
            )


def _tower_named(name: object) -> Tower:
    if not isinstance(name, str) or name not in TOWERS:
        raise UnsupportedError(
            f"the projector type {quoted(name)} is not supported; use {', '.join(sorted(TOWERS))}"
        )
    return TOWERS[name]


def _per_colour(settings: Settings, name: str) -> NDArray[np.float32]:
    values = settings.get(f"image_{name}")
    if not isinstance(values, list) or [type(value) for value in values] != [float] * 3:
        raise InvalidValueError(f"image_{name} is {quoted(values)}, not three numbers")
    return np.array(values, np.float32)[:, None]
