"""Serve models over OpenAI's HTTP protocol."""

import ipaddress
import logging
import os
import signal
import socket
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trueno.cli import generation, options
from trueno.cli.console import note, warn
from trueno.core.errors import InvalidValueError
from trueno.core.optional import require
from trueno.llm.model import Model
from trueno.serve import app

KEY_VARIABLE = "TRUENO_API_KEY"
#: How long the requests under way have to finish after SIGTERM.
_GRACE_SECONDS = 600


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="[NAME=]MODEL", help=options.MODEL_HELP)
    add("--host", default="127.0.0.1", metavar="ADDRESS", help="default: 127.0.0.1")
    add("--port", type=_port, default=8000, metavar="N", help="default: 8000; 0 takes a free one")
    add("--api-key", metavar="KEY", help=f"what requests must send; better set as {KEY_VARIABLE}")
    lists: dict[str, Any] = {"action": "append", "default": []}
    add("--allow-origin", metavar="URL", help="a web page's origin that may use it", **lists)
    add("--allow-host", metavar="NAME", help="a domain name that it is reached by", **lists)
    add("--max-sequences", type=options.count, metavar="N", help="how many run at once")
    add("--max-queue", type=options.count, metavar="N", help="how many more may wait")
    add("--cache-tokens", type=options.count, metavar="N", help="the size of the KV pool")
    options.add_load_options(parser)
    generation.add_model_settings(parser)
    options.add_device_options(parser)


def run(arguments: Namespace) -> int:
    uvicorn = require("uvicorn", "the server", "serve")
    sources, settings = _by_name(arguments.models), generation.from_flags(arguments)
    key = arguments.api_key
    if key is None:
        key = os.environ.get(KEY_VARIABLE, "").strip() or None
    app({}, key)  # A missing package or a bad key should not cost a download.
    with ExitStack() as stack:
        listener = stack.enter_context(_bound(arguments.host, arguments.port))
        loaded = stack.enter_context(options.opened_all(arguments, sources.values(), warm=True))
        models = dict(zip(sources, loaded, strict=True))
        defaults = {
            name: stack.enter_context(generation.for_model(model, arguments, settings, warm=True))
            for name, model in models.items()
            if isinstance(model, Model)
        }
        hosts = [arguments.host, *arguments.allow_host]
        served = app(models, key, origins=arguments.allow_origin, hosts=hosts, defaults=defaults)
        # uvicorn's own log of requests would hold their addresses, where clients put keys too.
        quiet = {"access_log": False, "log_level": "warning", "server_header": False, "ws": "none"}
        config = uvicorn.Config(served, timeout_graceful_shutdown=_GRACE_SECONDS, **quiet)
        server = uvicorn.Server(config)
        # It stops gracefully, and then raises the signal again for the handler that it found.
        signal.signal(signal.SIGTERM, server.handle_exit)
        _log_requests()
        _listen(listener, key, f"{', '.join(models)} on {loaded[0].device.info}")
        server.run([listener])
    return 0


def _by_name(given: list[str]) -> dict[str, str]:
    """A path is known by its last part, so that clients learn nothing of this machine."""
    sources = {}
    for text in given:
        name, equals, source = text.partition("=")
        if not equals or "://" in name or os.path.exists(text):
            path, source = Path(text).expanduser(), text
            name = Path(os.path.abspath(path)).name.removesuffix(".gguf") if path.exists() else text
        if name in sources:
            raise InvalidValueError(f"two models are called {name!r}; name one, as NAME=MODEL")
        sources[name] = source
    return sources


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
    note(f"serving {what} at http://{f'[{address}]' if ':' in address else address}:{port}/v1")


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
