"""The options that several commands share, and what they open."""

import json
import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from trueno.backends.selection import DeviceChain, open_exactly, open_fastest
from trueno.cli.console import warn
from trueno.core.config import BACKENDS, Config, resolve_config
from trueno.core.errors import InvalidValueError
from trueno.llm.convert.mixes import FILE_TYPES
from trueno.llm.encoder import DecoderEncoder
from trueno.llm.loading import load
from trueno.llm.model import Model

T = TypeVar("T")

MODEL_HELP = (
    "a pulled model, a GGUF file, a safetensors folder, or OWNER/NAME[:Q4_K_M] on Hugging Face"
)
_NAMED_BACKENDS = [name for name in BACKENDS if name != "auto"]
_KV_DTYPES = ("f16", "f32", "q8_0")
#: The arguments of `load` that a command may have flags for.
_LOAD_SETTINGS = (
    "context",
    "kv_dtype",
    "quantize",
    "max_sequences",
    "max_queue",
    "cache_tokens",
    "host_cache",
    "draft",
    "lora",
    "projector",
    "image_tokens",
)
_IS_ENCODER = "is an encoder; use trueno embed"


def word(text: str) -> str:
    return text.strip().lower()


def count(text: str) -> int:
    if not text.strip().isdecimal():
        raise ArgumentTypeError(f"expected a whole number, 0 or more, not {text!r}")
    return int(text)


def literal(text: str) -> object:
    """The number, switch, list or object that `text` spells, or else `text` itself."""
    spellings = {"True": "true", "False": "false", "None": "null", "-inf": "-Infinity"}
    try:
        return json.loads(spellings.get(text, text))
    except (ValueError, RecursionError):
        return text


def device_list(text: str) -> list[tuple[str, str]]:
    """Each device's backend and its adapter, which may be empty."""
    devices = []
    for device in text.split(","):
        backend, _, adapter = device.partition(":")
        if word(backend) not in _NAMED_BACKENDS:
            raise ArgumentTypeError(f"{backend!r} is not one of {', '.join(_NAMED_BACKENDS)}")
        devices.append((word(backend), adapter))
    return devices


def add_device_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("device").add_argument
    add("--backend", metavar="NAME", help=", ".join(BACKENDS))
    add("--adapter", metavar="NAME", help="an index or part of a name, from `trueno devices`")
    add("--memory-limit", metavar="SIZE", help="the most to hold on the device, such as 6GiB")
    add("--config", metavar="FILE", help="a TOML file of settings, which the flags above override")


def configuration(arguments: Namespace) -> Config:
    from_file = None if arguments.config is None else Config.from_file(arguments.config)
    flags = {name: getattr(arguments, name) for name in ("backend", "adapter", "memory_limit")}
    return resolve_config(from_file, **flags)


def add_quantize_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--quantize",
        metavar="TYPE",
        help=f"what a safetensors model is converted to: {', '.join(FILE_TYPES)} (default: f16)",
    )


def add_load_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_quantize_option(parser)
    add(
        "--context",
        type=count,
        metavar="N",
        help="the most tokens in a sequence (default: the model's own, if memory holds it)",
    )
    add("--kv-dtype", type=word, choices=_KV_DTYPES, default="f16", help="the KV cache's type")
    add(
        "--device",
        dest="devices",
        type=device_list,
        metavar="LIST",
        help="the devices to fill, in order, each as BACKEND[:ADAPTER]: cuda:0,cuda:1,cpu",
    )


def add_model_options(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_load_options(parser)
    parser.add_argument("--lora", metavar="ADAPTER", help="a LoRA adapter: a PEFT folder or GGUF")
    parser.add_argument("--draft", metavar="HEAD", help="a draft head that is not beside MODEL")
    parser.add_argument(
        "--projector", metavar="FILE", help="a tower for pictures that is not beside MODEL"
    )
    add_image_tokens_option(parser)


def add_image_tokens_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--image-tokens", type=count, metavar="N", help="the most tokens of a picture (4096)"
    )


@contextmanager
def opened_devices(arguments: Namespace) -> Iterator[DeviceChain]:
    """Those that `--device` names, or else the one that the settings choose."""
    config = configuration(arguments)
    with ExitStack() as stack:
        if getattr(arguments, "devices", None) is None:
            yield DeviceChain(stack.enter_context(open_fastest(config)))
            return
        if arguments.backend or arguments.adapter:
            raise InvalidValueError("--device takes the place of --backend and --adapter")
        devices = []
        for number, (backend, adapter) in enumerate(arguments.devices, start=1):
            own = replace(config, backend=backend, adapter=adapter)
            if backend == "cpu" and 1 < number == len(arguments.devices):
                own = replace(own, memory_limit=None)  # It takes what the others cannot.
            devices.append(stack.enter_context(open_exactly(own)))
        yield DeviceChain.of(devices)


@contextmanager
def opened(arguments: Namespace, kind: type[T], warm: bool = False) -> Iterator[T]:
    settings = {n: v for n in _LOAD_SETTINGS if (v := getattr(arguments, n, None)) is not None}
    with ExitStack() as stack:
        # A missing model should be one line, not a remark on the device and then the error.
        with warnings.catch_warnings(record=True) as remarks:
            chain = stack.enter_context(opened_devices(arguments))
        model: Any = stack.enter_context(
            load(arguments.model, chain, progress=True, warm=warm, **settings)
        )
        for remark in remarks:
            warn(remark.message)
        if kind is Model and isinstance(model, DecoderEncoder):
            model = model.model
        if not isinstance(model, kind):
            use = "generates text; use trueno run" if isinstance(model, Model) else _IS_ENCODER
            raise InvalidValueError(f"{model.name} {use}")
        yield model


def devices_of(model: Model) -> str:
    return " and ".join(str(device.info) for device in model.devices)
