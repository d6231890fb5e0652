"""SmolVLM's and Idefics 3's: SigLIP on each tile of a picture, and then on all of it."""

from trueno.core.numbers import round_up
from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.translation import Keys
from trueno.llm.vision.net import TowerNet
from trueno.llm.vision.pictures import Size
from trueno.llm.vision.tower import ROW, Configs, Fit, Tower, token_side
from trueno.llm.vision.towers import gemma3

AROUND, WHOLE = "<fake_token_around_image>", "<global-img>"
#: The vocabulary has a token for each tile of a grid of this side.
MOST_TILES = 6
LONGEST_EDGE = 4096


def forward(net: TowerNet) -> NodeId:
    return net.linear(net.merged(gemma3.siglip(net)), "mm.model.fc", net.text_width)


def tile_name(row: int, column: int) -> str:
    return f"<row_{row + 1}_col_{column + 1}>"


def fit(settings: Settings, size: Size, most_tokens: int) -> Fit:
    tile = settings.count("image_size")
    rows = ROW * (tile // token_side(settings)) ** 2
    whole = f"{AROUND}{WHOLE}{rows}{AROUND}"
    edge = min(settings.count("preproc_image_size", 4 * tile), LONGEST_EDGE)
    while edge > tile and settings.get("trueno.splits", True):
        scaled = with_longest_edge(size, edge)
        tiled = in_whole_tiles(scaled, tile)
        down, across = (length // tile for length in tiled)
        if (down * across + 1) * len(rows) <= most_tokens:
            lines = (
                "".join(f"{AROUND}{tile_name(row, column)}{rows}" for column in range(across))
                for row in range(down)
            )
            return Fit("\n".join([*lines, "", whole]), (scaled, tiled), tile)
        edge = round_up(edge, tile) - tile
    return Fit(whole, (with_longest_edge(size, edge), Size(tile, tile)))


def with_longest_edge(size: Size, edge: int) -> Size:
    """The other edge is even."""
    aspect = size.width / size.height
    other = max(round_up(int(edge / aspect if aspect >= 1 else edge * aspect), 2), 1)
    return Size(other, edge) if aspect >= 1 else Size(edge, other)


def in_whole_tiles(size: Size, tile: int) -> Size:
    aspect, edge = size.width / size.height, round_up(max(size), tile)
    other = round_up(max(int(edge / aspect if aspect >= 1 else edge * aspect), 1), tile)
    return Size(other, edge) if aspect >= 1 else Size(edge, other)


def translate(configs: Configs) -> Keys:
    keys, processor = (
        gemma3.siglip_keys(configs.vision, 1152, heads=16, patch=32),
        configs.processor,
    )
    tile = {"longest_edge": keys["image_size"]}
    processor.insist("max_image_size", tile, "a tile of another size than the tower's")
    return keys | {
        "projector.scale_factor": configs.whole.count("scale_factor", 2),
        "preproc_image_size": processor.get("size", {}).get("longest_edge"),
        "trueno.splits": bool(processor.get("do_image_splitting", True)),
    }


TOWER = Tower(
    "idefics3",
    forward,
    fit,
    {"projector.scale_factor": 2, "trueno.resample": 1},
    decoders=("llama",),
    marker="<image>",
    placeholder="<image>",
    model_types=("idefics3", "smolvlm"),
    translate=translate,
    names=gemma3.SIGLIP_NAMES | {r"^connector\.modality_projection\.proj": "mm.model.fc"},
    frame_tokens=(
        *(AROUND, WHOLE),
        *(tile_name(row, column) for row in range(MOST_TILES) for column in range(MOST_TILES)),
    ),
)
