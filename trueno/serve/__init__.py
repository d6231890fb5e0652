"""Models behind OpenAI's and Anthropic's HTTP protocols. It needs the `serve` extra."""

from collections.abc import Collection, Mapping
from typing import Any

from trueno.core.optional import require

__all__ = ["app"]


def app(
    models: Mapping[str, Any],
    api_key: str | None = None,
    *,
    origins: Collection[str] = (),
    hosts: Collection[str] = (),
    defaults: Mapping[str, Mapping[str, Any]] | None = None,
) -> Any:
    """An ASGI application for these loaded models, by the names that requests give.

    `origins` are the web pages that may use it, and `hosts` the domain names that it answers to.
    `defaults` holds, by a model's name, options of `generate` for requests that don't set them.
    """
    for package in ("starlette", "prometheus_client"):
        require(package, "the server", "serve")
    from trueno.serve.application import build
    from trueno.serve.models import of_loaded

    return build(of_loaded(models, defaults or {}), api_key, origins, hosts)
