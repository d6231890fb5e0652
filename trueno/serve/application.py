"""The routes, and what stands before them."""

import asyncio
import time
from collections.abc import Callable, Collection, Coroutine, Mapping
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.llm.encoder import Encoder
from trueno.llm.model import Model
from trueno.serve import encodings
from trueno.serve.choices import ChatChoice, Json, TextChoice
from trueno.serve.completions import Completions
from trueno.serve.errors import Refusal, refusal_for
from trueno.serve.exchange import Exchange, json_response
from trueno.serve.fields import Fields
from trueno.serve.guard import Guard
from trueno.serve.metrics import Metrics, Observer
from trueno.serve.orders import Order, chat_order, text_order

#: Whether they are arriving, waiting or being answered. A model's own queue is usually full first.
MAX_OPEN_REQUESTS = 2048

Handler = Callable[[Exchange, bytes], Coroutine[Any, Any, None]]


def build(
    models: Mapping[str, Model | Encoder],
    key: str | None,
    origins: Collection[str],
    hosts: Collection[str],
    defaults: Mapping[str, Mapping[str, Any]],
) -> Starlette:
    if not isinstance(models, Mapping) or not all(
        isinstance(name, str) and isinstance(m, Model | Encoder) for name, m in models.items()
    ):
        raise InvalidTypeError('give loaded models by name, as {"name": trueno.llm.load(...)}')
    if key is not None and not (isinstance(key, str) and key and key == key.strip()):
        raise InvalidValueError("the API key must be text: not empty, and with no space around it")
    origins, hosts = (
        [name.lower().rstrip("/") for name in ([names] if isinstance(names, str) else names)]
        for names in (origins, hosts)
    )
    service = _Service(dict(models), defaults)
    posts: dict[str, Handler] = {
        "chat/completions": partial(service.complete, chat_order, ChatChoice),
        "completions": partial(service.complete, text_order, TextChoice),
        "embeddings": partial(service.encode, encodings.embed),
        "rerank": partial(service.encode, encodings.rerank),
    }
    places = asyncio.Semaphore(MAX_OPEN_REQUESTS)
    routes = [
        *(Route(f"/v1/{path}", _Post(h, places), methods=["POST"]) for path, h in posts.items()),
        Route("/v1/models", service.list_models),
        Route("/v1/models/{name:path}", service.show_model),
        Route("/health", service.health),
        Route("/metrics", service.show_metrics),
    ]
    sharing = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
    middleware = [
        Middleware(Observer, service.metrics),
        *([Middleware(CORSMiddleware, allow_origins=origins, **sharing)] if origins else []),  # type: ignore[arg-type]
        Middleware(_Explainer),
        Middleware(Guard, key, origins, hosts),
    ]
    handlers: Any = {HTTPException: _explained}
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)


async def _explained(request: Request | None, error: Exception) -> Response:
    refusal = refusal_for(error)
    return json_response(refusal.body, refusal.status, headers=refusal.headers)


class _Explainer:
    """Middleware. Starlette's own would pass an error on, to be logged with its text."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except Exception as error:
            if scope["type"] != "http" or isinstance(error, ClientDisconnect):
                raise
            await (await _explained(None, error))(scope, receive, send)


class _Post:
    def __init__(self, handler: Handler, places: asyncio.Semaphore) -> None:
        self._handler, self._places = handler, places

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._places.locked():
            raise Refusal(429, f"{MAX_OPEN_REQUESTS} requests are open already; try again later")
        async with self._places:
            exchange = Exchange(scope, receive, send)
            await exchange.while_connected(self._handler(exchange, await exchange.body()))


class _Service:
    def __init__(
        self, models: dict[str, Model | Encoder], defaults: Mapping[str, Mapping[str, Any]]
    ) -> None:
        self._models, self._defaults, self._since = models, defaults, int(time.time())
        self.metrics = Metrics(models)

    async def complete(
        self,
        ordering: Callable[[Model, Fields, Mapping[str, Any]], Order],
        form: type[ChatChoice | TextChoice],
        exchange: Exchange,
        body: bytes,
    ) -> None:
        def prepared() -> tuple[str, Completions]:
            name, model, fields = self._addressed(body)
            if not isinstance(model, Model):
                fields.refuse("model", f"{name!r} is an encoder, and writes no text")
            order = ordering(model, fields, self._defaults.get(name, {}))
            return name, Completions(name, model.tokenizer, order, form)

        started = time.perf_counter()
        name, completions = await asyncio.to_thread(prepared)
        first_token = self.metrics.first_token.labels(name)
        await completions.answer(
            exchange, lambda: first_token.observe(time.perf_counter() - started)
        )

    async def encode(self, encoding: encodings.Encoding, exchange: Exchange, body: bytes) -> None:
        name, model, fields = await asyncio.to_thread(self._addressed, body)
        if not isinstance(model, Encoder):
            fields.refuse("model", f"{name!r} writes text, and is no encoder")
        result = await encoding(model, fields)
        await exchange.reply(lambda: {"model": name, **result()})

    async def list_models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [*map(self._card, self._models)]})

    async def show_model(self, request: Request) -> Response:
        return json_response(self._card(request.path_params["name"]))

    async def health(self, request: Request) -> Response:
        for model in self._models.values():
            if isinstance(model, Model):
                model.stats  # noqa: B018 (It raises if the model is closed.)
        return json_response({"status": "ok"})

    async def show_metrics(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _addressed(self, body: bytes) -> tuple[str, Model | Encoder, Fields]:
        fields = Fields.parse(body)
        if len(self._models) == 1:
            name = fields.take("model", str, next(iter(self._models)))
        else:
            name = fields.need("model", str)
        return name, self._named(name), fields

    def _named(self, name: str) -> Model | Encoder:
        if name not in self._models:
            message = f"no model is called {name[:80]!r}; there are: {', '.join(self._models)}"
            raise Refusal(404, message, "model", "model_not_found")
        return self._models[name]

    def _card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._since, "owned_by": "trueno"}
        return card | {"max_model_len": self._named(name).context}
