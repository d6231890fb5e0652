"""Serve models over OpenAI's and Anthropic's HTTP protocols, with a page to chat in."""

import ipaddress
import logging
import os
import signal
import socket
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from trueno.cli import generation, options
from trueno.cli.console import note, warn
from trueno.core.errors import InvalidValueError
from trueno.core.optional import require
from trueno.llm.encoder import Encoder
from trueno.llm.model import Model
from trueno.serve import app

KEY_VARIABLE = "TRUENO_API_KEY"
#: How long the requests under way have to finish after SIGTERM.
_GRACE_SECONDS = 600


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    about = f"{options.MODEL_HELP}; without any, all pulled models"
    models = add("models", nargs="+", default=[], metavar="[NAME=]MODEL", help=about)
    models.required = False  # With nargs="*", argparse would refuse those that follow an option.
    add("--host", default="127.0.0.1", metavar="ADDRESS", help="default: 127.0.0.1")
    add("--port", type=_port, default=8000, metavar="N", help="default: 8000; 0 takes a free one")
    add("--api-key", metavar="KEY", help=f"what requests must send; better set as {KEY_VARIABLE}")
    lists: dict[str, Any] = {"action": "append", "default": []}
    add("--allow-origin", metavar="URL", help="a web page's origin that may use it", **lists)
    add("--allow-host", metavar="NAME", help="a domain name that it is reached by", **lists)
    add("--max-sequences", type=options.count, metavar="N", help="how many run at once")
    add("--max-queue", type=options.count, metavar="N", help="how many more may wait")
    add("--cache-tokens", type=options.count, metavar="N", help="the size of the KV pool")
    add("--host-cache", metavar="SIZE", help="host memory for prefixes that leave a GPU's pool")
    add("--truncate", action="store_true", help="cut texts to embed that do not fit the context")
    about = "an option of one model, such as --set chat context=8192; may be repeated"
    add("--set", nargs=2, metavar=("NAME", "OPTION=VALUE"), help=about, **lists)
    options.add_load_options(parser)
    options.add_image_tokens_option(parser)
    generation.add_model_settings(parser)
    options.add_device_options(parser)


def run(arguments: Namespace) -> int:
    uvicorn = require("uvicorn", "the server", "serve")
    generation.from_flags(arguments)  # A bad flag should not cost a download.
    key = arguments.api_key
    if key is None:
        key = os.environ.get(KEY_VARIABLE, "").strip() or None
    app({}, key)  # Nor should a missing package or a bad key.
    from trueno.cli import offers
    from trueno.serve.application import build
    from trueno.serve.models import Models

    with ExitStack() as stack:
        listener = stack.enter_context(_bound(arguments.host, arguments.port))
        files = offers.fetch_named(arguments)
        chain = stack.enter_context(options.opened_devices(arguments))
        named = offers.named_offers(files, chain, arguments)
        models = Models(lambda: named or offers.pulled_offers(chain, arguments))
        stack.callback(models.close)
        if named:
            models.load_those_that_fit()
        served = build(models, key, arguments.allow_origin, [arguments.host, *arguments.allow_host])
        # uvicorn's own log of requests would hold their addresses, where clients put keys too.
        quiet = {"access_log": False, "log_level": "warning", "server_header": False, "ws": "none"}
        config = uvicorn.Config(served, timeout_graceful_shutdown=_GRACE_SECONDS, **quiet)
        server = uvicorn.Server(config)
        # It stops gracefully, and then raises the signal again for the handler that it found.
        signal.signal(signal.SIGTERM, server.handle_exit)
        _log_requests()
        offered = _described(models.offers(), models.loaded)
        _listen(listener, key, f"{offered} on {chain.first.info}")
        server.run([listener])
    return 0


def _described(names: Iterable[str], loaded: Mapping[str, Model | Encoder]) -> str:
    described = [
        f"{name} (context {loaded[name].context:,})" if name in loaded else f"{name} (on demand)"
        for name in names
    ]
    return ", ".join(described) or "no model yet (add some with trueno pull)"


def _bound(host: str, port: int) -> socket.socket:
    """Bound first, so that a port in use costs no loading. It listens once the models are ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)[
            0
        ]
        listener = socket.socket(family, kind, protocol or socket.IPPROTO_TCP)
        if os.name == "posix":  # On Windows it would let another program take the port over.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InvalidValueError(f"cannot listen on {host!r}, port {port}: {error}") from None
    return listener


def _listen(listener: socket.socket, key: str | None, what: str) -> None:
    address, port = listener.getsockname()[:2]
    if warning := exposure(address, key):
        warn(warning)
    listener.listen()
    url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
    note(f"serving {what} at {url}/v1\nchat in your browser at {url}/")


def exposure(address: str, key: str | None) -> str | None:
    if key or ipaddress.ip_address(address).is_loopback:
        return None
    return f"anyone who can reach {address} can use the models: set {KEY_VARIABLE} or --api-key"


def _log_requests() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logging.getLogger("trueno.serve").addHandler(handler)
    logging.getLogger("trueno.serve").setLevel(logging.INFO)


def _port(text: str) -> int:
    if (port := options.count(text)) > 65_535:
        raise ArgumentTypeError(f"a port is at most 65535, not {port}")
    return port
