"""What Gemma 4's unified models have in place of a tower: one product for each token's pixels."""

from dataclasses import replace

import numpy as np

from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.trace import BothWays
from trueno.llm.models.translation import Keys, Tensors, matching
from trueno.llm.vision.net import TowerNet
from trueno.llm.vision.tower import Configs
from trueno.llm.vision.towers import gemma4

#: That of its layer norms. The file's is for the RMS norm.
EPSILON = 1e-5
NAMES = gemma4.NAMES | {
    r"^(embed_vision|vision_embedder)\.": "v.",
    r"^v\.patch_ln(\d)": r"v.patch_norm.\1",
    r"^v\.patch_dense": "v.patch_embd",
    r"^v\.pos_norm": "v.patch_norm.3",
    r"^v\.pos_embedding": "v.position_embd.weight",
}


def forward(net: TowerNet) -> NodeId:
    merge, side = net.merge, net.settings.count("patch_size")
    # From (patch's row, patch's column, colour, row, column) to one square for each colour.
    squares = net.patches.reshape(-1, merge, merge, 3, side, side).transpose(0, 3, 1, 4, 2, 5)
    x = net.layer_norm(squares.reshape(-1, 3 * (merge * side) ** 2), "v.patch_norm.1", eps=EPSILON)
    x = net.layer_norm(net.linear(x, "v.patch_embd", net.width), "v.patch_norm.2", eps=EPSILON)
    rows, columns = (places[:: merge**2] // merge for places in (net.rows, net.columns))
    x = net.layer_norm(x + gemma4.positions(net, rows, columns), "v.patch_norm.3", eps=EPSILON)
    return gemma4.projected(net, x)


def both_ways(settings: Settings) -> BothWays:
    return BothWays.PAST_WINDOWS if settings.get("trueno.both_ways", True) else BothWays.NOWHERE


def translate(configs: Configs) -> Keys:
    return {
        **gemma4.common_keys(configs, usual_attention="vision"),
        **dict.fromkeys(("block_count", "feed_forward_length", "attention.head_count"), 0),
        "embedding_length": configs.vision.count("mm_embed_dim", 3840),
        "attention.layer_norm_epsilon": configs.vision.number("rms_norm_eps", 1e-6),
    }


def rearrange(tensors: Tensors, configs: Configs) -> None:
    """A checkpoint has a token's colours last, and the two halves of the table interleaved."""
    for name, tensor in matching(tensors, r"^v\.patch_(norm\.1\.|embd\.weight)"):
        tensors[name] = tensor.columns(np.arange(tensor.shape[-1]).reshape(-1, 3).T.ravel())
    table = tensors["v.position_embd.weight"]
    tensors["v.position_embd.weight"] = table.transformed(lambda values: values.swapaxes(0, 1))


TOWER = replace(
    gemma4.TOWER,
    name="gemma4uv",
    forward=forward,
    model_types=("gemma4_unified",),
    translate=translate,
    names=NAMES,
    rearrange=rearrange,
    both_ways=both_ways,
)
