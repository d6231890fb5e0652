"""A small random checkpoint of each family that takes pictures, and its view of a chat."""

import base64
import io
import json
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

from tests.llm.checkpoints import save_byte_pairs
from tests.llm.families import (
    ALTERNATING,
    EXPERTS,
    FAMILIES,
    HEAD,
    SIZES,
    Checkpoint,
    random_model,
    rope,
)

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'MENTION' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
LAYERS = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIGLIP = {**LAYERS, "num_attention_heads": 2, "image_size": 64, "patch_size": 8}
QWEN_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "depth": 2,
    "num_heads": 2,
    "patch_size": 8,
    "out_hidden_size": SIZES["hidden_size"],
    "num_position_embeddings": 49,
}
HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


@dataclass(frozen=True)
class Kind:
    """What the families with one kind of tower share."""

    #: The placeholder, and then the other tokens of a picture.
    tokens: list
    mention: str
    image_processor: str
    settings: dict
    #: From the tokenizer and the image processor.
    processor: object


def _qwen_processor(tokenizer, images):
    return _without_other_media(transformers.Qwen3VLProcessor, tokenizer, images)


def _gemma4_processor(tokenizer, images):
    names = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    names |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<unk>")
    tokenizer._set_model_specific_special_tokens(names)
    return _without_other_media(
        transformers.Gemma4Processor, tokenizer, images, feature_extractor=None
    )


def _without_other_media(kind, tokenizer, images, **others):
    """The classes insist on a processor for video, which needs torchvision."""
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient(image_processor=images, tokenizer=tokenizer, video_processor=None, **others)


def _gemma3_processor(tokenizer, images):
    names = ("image_token", "boi_token", "eoi_token")
    tokenizer._set_model_specific_special_tokens(dict(zip(names, GEMMA3.tokens, strict=True)))
    return transformers.Gemma3Processor(images, tokenizer, image_seq_length=16)


@dataclass
class _PixtralProcessor:
    """transformers' own needs torchvision, though not for its image processor."""

    tokenizer: object
    images: object

    def __call__(self, text, images, return_tensors):
        inputs = dict(self.images(images[0], patch_size=16, return_tensors=return_tensors))
        first, *others = text[0].split("[IMG]")
        for (height, width), after in zip(inputs["image_sizes"], others, strict=True):
            lines = ["[IMG]" * int(width // 16)] * int(height // 16)
            first += "[IMG_BREAK]".join(lines) + "[IMG_END]" + after
        return inputs | dict(self.tokenizer([first], return_tensors=return_tensors))


QWEN = Kind(
    ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "<|vision_start|><|image_pad|><|vision_end|>",
    "Qwen2VLImageProcessorPil",
    {"patch_size": 8, "size": {"shortest_edge": 1024, "longest_edge": 8192}, **HALF},
    _qwen_processor,
)
GEMMA3 = Kind(
    ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "<start_of_image>",
    "Gemma3ImageProcessorPil",
    {"size": {"height": 64, "width": 64}, "image_seq_length": 16},
    _gemma3_processor,
)
GEMMA4 = Kind(
    ["<|image|>", "<|image>", "<image|>"],
    "<|image|>",
    "Gemma4ImageProcessorPil",
    {"patch_size": 4, "max_soft_tokens": 70},
    _gemma4_processor,
)
PIXTRAL = Kind(
    ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
    "[IMG]",
    "PixtralImageProcessorPil",
    {"patch_size": 8, "size": {"longest_edge": 96}},
    _PixtralProcessor,
)
IDEFICS = Kind(
    ["<image>", "<fake_token_around_image>", "<global-img>"]
    + [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)],
    "<image>",
    "Idefics3ImageProcessorPil",
    {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}},
    lambda tokenizer, images: transformers.Idefics3Processor(images, tokenizer, 4),
)

_SECTIONS = {"mrope_section": [12, 10, 10], "mrope_interleaved": True}
_QWEN3 = {**HEAD, **rope("default", **_SECTIONS)}
_QWEN35 = rope("default", partial_rotary_factor=0.5, mrope_section=[6, 5, 5])
_DEEPSTACK = QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}
_GEMMA4_TOWER = {**LAYERS, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
_GEMMA4_TOWER |= {"patch_size": 4, "position_embedding_size": 96}
_BOTH_WAYS = {"use_bidirectional_attention": "vision"}
_UNIFIED = {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 40}

#: By model type: its kind, and the settings of its text model, its tower and the whole.
TOWERS = {
    "qwen3_5": (QWEN, FAMILIES["qwen3_5_text"] | _QWEN35, QWEN_TOWER, {}),
    "qwen3_5_moe": (QWEN, FAMILIES["qwen3_5_moe_text"] | _QWEN35, QWEN_TOWER, {}),
    "qwen3_vl": (QWEN, _QWEN3, _DEEPSTACK, {}),
    "qwen3_vl_moe": (QWEN, _QWEN3 | EXPERTS, _DEEPSTACK, {}),
    "gemma3": (GEMMA3, FAMILIES["gemma3_text"], SIGLIP, {"mm_tokens_per_image": 16}),
    "gemma4": (
        GEMMA4,
        FAMILIES["gemma4_text, experts"] | _BOTH_WAYS,
        _GEMMA4_TOWER | {"standardize": True},
        {},
    ),
    "gemma4, small": (
        GEMMA4,
        FAMILIES["gemma4_text, shared KV"],
        _GEMMA4_TOWER | {"use_clipped_linears": True},
        {},
    ),
    "gemma4_unified": (
        GEMMA4,
        {**HEAD, "sliding_window": 12, "global_head_dim": 128, "layer_types": ALTERNATING},
        _UNIFIED,
        {"audio_config": {"audio_embed_dim": 32}},
    ),
    "mistral3": (
        PIXTRAL,
        {"model_type": "ministral3", **FAMILIES["ministral3"]},
        # llama.cpp's converter numbers the projector's matrices as layers, and so needs three.
        {"model_type": "pixtral", **SIGLIP, "image_size": 96, "num_hidden_layers": 3},
        {},
    ),
    "idefics3": (IDEFICS, {"model_type": "llama"}, SIGLIP, {"scale_factor": 4}),
}


def picture(height, width, seed=0):
    """Blocks of colour, with noise on them."""
    rng = np.random.default_rng([height, width, seed])
    blocks = Image.fromarray(rng.integers(0, 200, (5, 4, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(blocks) + rng.integers(0, 56, (height, width, 3), np.uint8))


def encoded(image, kind="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(encoded(image)).decode()}"


def written(word):
    """A picture of a word."""
    image = Image.new("RGB", (480, 240), "white")
    ImageDraw.Draw(image).text((240, 120), word, "black", anchor="mm", font_size=96)
    return image


def asking(*parts):
    """A user's message of texts and pictures."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": "user", "content": content}


TWO_PICTURES = [asking("Hello", picture(90, 150), " and ", picture(70, 33), "world?")]


@dataclass
class SeeingCheckpoint(Checkpoint):
    processor: object = None

    @classmethod
    def of(cls, folder, family):
        kind, text, vision, whole = TOWERS[family]
        save_byte_pairs(folder, transformers.Qwen2Tokenizer)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens(kind.tokens, special_tokens=True)
        tokenizer.chat_template = TEMPLATE.replace("MENTION", kind.mention)
        tokenizer.save_pretrained(folder)
        images = getattr(transformers, kind.image_processor)(**kind.settings)
        (folder / "preprocessor_config.json").write_text(json.dumps(images.to_dict()))

        config = transformers.AutoConfig.for_model(
            family.partition(",")[0], text_config=SIZES | text, vision_config=vision, **whole
        )
        config.image_token_id = tokenizer.convert_tokens_to_ids(kind.tokens[0])
        model = random_model(config, transformers.AutoModelForImageTextToText)
        _perturb_tower(model)
        model.save_pretrained(folder)
        return cls(model, folder, kind.processor(tokenizer, images))

    def inputs(self, chat):
        parts = [part for m in chat if isinstance(m["content"], list) for part in m["content"]]
        images = [part["image"] for part in parts if part["type"] == "image"]
        text = self.processor.tokenizer.apply_chat_template(chat, tokenize=False)
        return dict(self.processor(text=[text], images=[images], return_tensors="pt"))

    def seen(self, chat):
        """transformers' tokens of a chat, and their logits."""
        inputs = self.inputs(chat)
        if self.model.config.model_type == "gemma4_unified":
            inputs |= _whole_tokens(inputs)
        logits = self.model(**inputs, use_cache=False).logits
        return inputs["input_ids"][0].tolist(), logits[0].numpy()


def _perturb_tower(model):
    """What `perturb` leaves at a size that hides mistakes, or is not a number at all."""
    for name, weight in model.state_dict().items():
        if name.endswith(("put_min", "put_max")):
            weight.fill_(-1.5 if name.endswith("min") else 2)
        elif name.endswith(("std_bias", "std_scale")):
            weight.copy_(torch.rand_like(weight) + 0.5)
        elif weight.ndim > 3:  # A patch's kernel.
            weight.copy_(torch.randn_like(weight) / weight[0].numel() ** 0.5)
        elif "pos_embed" in name or "position_embedding" in name:
            weight.copy_(torch.randn_like(weight) / 2)
        elif "projection" in name:  # llama.cpp's converter rounds some of these.
            weight.copy_(weight.half())


def _whole_tokens(inputs):
    """The unified models' own processor needs torchvision. It is Gemma 4's, with patches joined."""
    all_pixels, all_places = torch.zeros(0, 70, 432), torch.zeros(0, 70, 2, dtype=torch.long)
    for patches, places in zip(inputs["pixel_values"], inputs["image_position_ids"], strict=True):
        pixels, token_places = torch.zeros(70, 12, 12, 3), torch.full((70, 2), -1)
        used = sorted(
            (y // 3, x // 3, y % 3, x % 3, n) for n, (x, y) in enumerate(places.tolist()) if x >= 0
        )
        for token, ((row, column), group) in enumerate(groupby(used, lambda patch: patch[:2])):
            token_places[token] = torch.tensor([column, row])
            for *_, y, x, n in group:
                pixels[token, 4 * y : 4 * y + 4, 4 * x : 4 * x + 4] = patches[n].reshape(4, 4, 3)
        all_pixels = torch.cat([all_pixels, pixels.reshape(1, 70, -1)])
        all_places = torch.cat([all_places, token_places[None]])
    return {"pixel_values": all_pixels, "image_position_ids": all_places}
