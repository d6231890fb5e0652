"""What the file of a tower supplies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.trace import BothWays
from trueno.llm.models.translation import Keys, Tensors
from trueno.llm.vision.net import TowerNet, merge_of
from trueno.llm.vision.pictures import Size

#: In a prompt's text, it stands for one of a tower's rows. No valid text holds a lone surrogate.
ROW = "\udffc"


class Fit(NamedTuple):
    """How a picture of some size gets into a prompt."""

    #: What takes the place of its marker.
    spelling: str
    #: It is resized to each in turn.
    sizes: tuple[Size, ...]
    #: If given, the tower sees each square of this side, and then the whole shrunk to one more.
    tile: int | None = None


class Configs(NamedTuple):
    """A checkpoint's settings: all of config.json, two parts of it, and those of its processor."""

    whole: Settings
    vision: Settings
    text: Settings
    processor: Settings


@dataclass(frozen=True)
class Tower:
    #: llama.cpp's name for it, the `projector_type`.
    name: str
    #: A row for each token of a picture. Its calls also declare the tensors that a file needs.
    forward: Callable[[TowerNet], NodeId]
    #: It takes a picture's size, and the most rows that the picture should have.
    fit: Callable[[Settings, Size, int], Fit]
    #: The values of the keys that a file may lack. Keys are without "clip.vision.".
    defaults: Keys
    #: GGUF's names of the architectures that it goes with.
    decoders: tuple[str, ...]

    #: The token that a chat template writes for a picture, and the one in the places of the rows.
    marker: str
    placeholder: str

    #: transformers' names for the models that have it.
    model_types: tuple[str, ...]
    #: A checkpoint's settings in GGUF's terms. It refuses those that `forward` would get wrong.
    translate: Callable[[Configs], Keys]
    #: Patterns in tensors' names and their replacements, applied after those that all share.
    names: Mapping[str, str] = field(default_factory=dict)
    #: Changes the renamed tensors to GGUF's conventions.
    rearrange: Callable[[Tensors, Configs], None] = lambda tensors, configs: None

    #: The other tokens that frame a picture. Nobody's text may spell any of these.
    frame_tokens: tuple[str, ...] = ()
    #: How a template writes the marker, with "{}" for it.
    mention: str = "{}"
    #: Where a picture's tokens see each other in the text model.
    both_ways: Callable[[Settings], BothWays] = lambda settings: BothWays.NOWHERE
    #: Whether the text model's RoPE turns a picture's tokens by their rows and columns.
    has_axes: bool = False


def token_side(settings: Settings) -> int:
    """The pixels along one side of what becomes a token."""
    return settings.count("patch_size") * merge_of(settings)


def size_keys(
    vision: Settings, width: int, layers: int, heads: int, hidden: int, epsilon: float
) -> Keys:
    """The arguments stand in for what config.json leaves out."""
    vision.insist("num_channels", 3, "a picture that is not RGB")
    return {
        "embedding_length": vision.count("hidden_size", width),
        "block_count": vision.count("num_hidden_layers", vision.get("depth", layers)),
        "attention.head_count": vision.count("num_attention_heads", vision.get("num_heads", heads)),
        "feed_forward_length": vision.count("intermediate_size", hidden),
        "attention.layer_norm_epsilon": vision.number(
            "layer_norm_eps", vision.get("rms_norm_eps", epsilon)
        ),
    }


def rope_base(vision: Settings, usual: float) -> Keys:
    given = vision.get("rope_parameters", {}).get("rope_theta", vision.get("rope_theta", usual))
    return {"rope.freq_base": float(given)}
