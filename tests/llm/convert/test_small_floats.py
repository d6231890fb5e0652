"""A checkpoint in FP8 or NVFP4 gives the logits of the weights that it stands for."""

import pytest
import torch
from safetensors.torch import save_file

from tests.llm.checkpoints import edit_json
from tests.llm.families import Checkpoint, assert_exact

FP8 = torch.float8_e4m3fn
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
FLOAT_GROUPS = {"config_groups": {"all": {"weights": {"type": "float"}}}}


def fp8(weight, scale_name, scale_shape, block):
    """The stored tensors by the endings of their names, and the weight that they stand for."""
    scales = (torch.rand(scale_shape) + 0.5) / 100
    rows, columns = weight.shape
    grid = scales.reshape(scale_shape or (1, 1))
    spread = grid.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns]
    codes = (weight / spread).to(FP8)
    return {"": codes, scale_name: scales}, codes.float() * spread


def fp8_blocks(weight):
    return fp8(weight, "_scale_inv", tuple(-(-size // 128) for size in weight.shape), (128, 128))


def fp8_rows(weight):
    return fp8(weight, "_scale", (len(weight), 1), (1, weight.shape[1]))


def fp8_whole(weight):
    return fp8(weight, "_scale", (), weight.shape)


def nvfp4(weight):
    rows, columns = weight.shape
    codes = torch.randint(0, 16, weight.shape, dtype=torch.uint8)
    scales, factor = (torch.rand(rows, columns // 16) * 30 + 5).to(FP8), torch.tensor(1e-3)
    values = FP4_VALUES[codes.long()] * scales.float().repeat_interleave(16, 1) * factor
    pairs = codes[:, 0::2] | codes[:, 1::2] << 4
    return {"": pairs, "_scale": scales, "_scale_2": factor}, values


def nvfp4_packed(weight):
    stored, values = nvfp4(weight)
    inverse = 1 / stored["_scale_2"][None]
    return {"_packed": stored[""], "_scale": stored["_scale"], "_global_scale": inverse}, values


@pytest.mark.parametrize(
    ("pack", "settings"),
    [
        (fp8_blocks, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
        (fp8_rows, {"quant_method": "compressed-tensors", **FLOAT_GROUPS}),
        (fp8_whole, {"quant_method": "modelopt"}),
        (nvfp4, {"quant_method": "modelopt"}),
        (nvfp4_packed, {"quant_method": "compressed-tensors", **FLOAT_GROUPS}),
    ],
)
def test_small_floats_are_widened_with_their_scales(tmp_path, pack, settings):
    saved, tensors = Checkpoint.of(tmp_path, "llama"), {}
    for name, weight in saved.model.state_dict().items():
        if name.endswith("_proj.weight"):
            stored, values = pack(weight)
            weight.copy_(values)
            tensors |= {name + ending: tensor for ending, tensor in stored.items()}
            tensors[name.replace("weight", "input_scale")] = torch.tensor(0.1)
        else:
            tensors[name] = weight
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config=settings)
    assert_exact(saved)
