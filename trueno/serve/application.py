"""The routes, and what stands before them."""

import asyncio
import time
from collections.abc import Callable, Collection, Coroutine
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

from trueno.core.errors import InvalidValueError
from trueno.llm.encoder import Encoder
from trueno.llm.model import Model
from trueno.llm.text.abandonment import in_thread
from trueno.serve import encodings, page, tokens
from trueno.serve.errors import Refusal, refusal_for
from trueno.serve.exchange import Exchange, json_response
from trueno.serve.fields import Fields, Json
from trueno.serve.generation import Generation, Reply
from trueno.serve.generation import Request as GenerationRequest
from trueno.serve.guard import Guard, route_path
from trueno.serve.metrics import Metrics, Observer
from trueno.serve.models import Models, Offer, Served
from trueno.serve.protocols import completions, messages, responses

#: Whether they are arriving, waiting or being answered. A model's own queue is usually full first.
MAX_OPEN_REQUESTS = 2048

Handler = Callable[[Exchange, Fields], Coroutine[Any, Any, None]]
Translation = Callable[[Served[Model], Fields], tuple[GenerationRequest, Reply]]


def build(
    models: Models, key: str | None, origins: Collection[str], hosts: Collection[str]
) -> Starlette:
    if key is not None and not (isinstance(key, str) and key and key == key.strip()):
        raise InvalidValueError("the API key must be text: not empty, and with no space around it")
    origins, hosts = (
        [name.lower().rstrip("/") for name in ([names] if isinstance(names, str) else names)]
        for names in (origins, hosts)
    )
    service = _Service(models)
    # Agents send their vendor's names for models, so their routes take any.
    posts: dict[str, Handler] = {
        "/v1/chat/completions": partial(service.generate, completions.read_chat),
        "/v1/completions": partial(service.generate, completions.read_text),
        "/v1/responses": partial(service.generate, responses.read, any_name=True),
        "/v1/messages": partial(service.generate, messages.read, any_name=True),
        "/v1/messages/count_tokens": service.count_tokens,
        "/v1/embeddings": partial(service.encode, encodings.embed),
        "/v1/rerank": partial(service.encode, encodings.rerank),
        "/tokenize": partial(service.use_tokenizer, tokens.tokenize),
        "/detokenize": partial(service.use_tokenizer, tokens.detokenize),
    }
    places = asyncio.Semaphore(MAX_OPEN_REQUESTS)
    page_routes = page.routes()
    routes = [
        *page_routes,
        *(Route(path, _Post(h, places), methods=["POST"]) for path, h in posts.items()),
        Route("/v1/models", service.list_models),
        Route("/v1/models/{name:path}", service.show_model),
        Route("/health", service.health),
        Route("/metrics", service.show_metrics),
    ]
    open_paths = {"/health", *(route.path for route in page_routes)}
    sharing = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
    middleware = [
        Middleware(Observer, service.metrics),
        *([Middleware(CORSMiddleware, allow_origins=origins, **sharing)] if origins else []),  # type: ignore[arg-type]
        Middleware(_Explainer),
        Middleware(Guard, key, origins, hosts, open_paths),
    ]
    handlers: Any = {HTTPException: _explained}
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)


async def _explained(request: Request, error: Exception) -> Response:
    refusal = refusal_for(error)
    is_anthropic = route_path(request.scope).startswith("/v1/messages")
    body = refusal.anthropic_body if is_anthropic else refusal.openai_body
    return json_response(body, refusal.status, headers=refusal.headers)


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
            await (await _explained(Request(scope), error))(scope, receive, send)


class _Post:
    def __init__(self, handler: Handler, places: asyncio.Semaphore) -> None:
        self._handler, self._places = handler, places

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._places.locked():
            raise Refusal(429, f"{MAX_OPEN_REQUESTS} requests are open already; try again later")
        async with self._places:
            exchange = Exchange(scope, receive, send)
            await exchange.while_connected(self._handle(exchange, await exchange.body()))

    async def _handle(self, exchange: Exchange, body: bytes) -> None:
        await self._handler(exchange, await asyncio.to_thread(Fields.parse, body))


class _Service:
    def __init__(self, models: Models) -> None:
        self._models, self._since = models, int(time.time())
        self.metrics = Metrics(lambda: models.loaded)

    async def generate(
        self, translate: Translation, exchange: Exchange, fields: Fields, any_name: bool = False
    ) -> None:
        started = time.perf_counter()
        async with self._models.use(fields.take("model", str), Model, any_name=any_name) as served:

            def prepared() -> tuple[Generation, Reply]:
                request, reply = translate(served, fields)
                return Generation(served.model, request), reply

            generation, reply = await in_thread(prepared)
            first_token = self.metrics.first_token.labels(served.name)
            await generation.answer(
                exchange, reply, lambda: first_token.observe(time.perf_counter() - started)
            )

    async def count_tokens(self, exchange: Exchange, fields: Fields) -> None:
        async with self._models.use(fields.take("model", str), Model, any_name=True) as served:
            await exchange.reply(lambda: messages.count_tokens(served, fields))

    async def encode(
        self, encoding: encodings.Encoding, exchange: Exchange, fields: Fields
    ) -> None:
        async with self._models.use(fields.take("model", str), Encoder) as served:
            result = await encoding(served, fields)
            await exchange.reply(lambda: {"model": served.name, **result()})

    async def use_tokenizer(
        self, answer: Callable[[Served[Any], Fields], Json], exchange: Exchange, fields: Fields
    ) -> None:
        kinds: list[type[Any]] = [Model, Encoder]
        async with self._models.use(fields.take("model", str), *kinds) as served:
            await exchange.reply(lambda: answer(served, fields))

    async def list_models(self, request: Request) -> Response:
        cards = [self._card(name, offer) for name, offer in self._models.offers().items()]
        return json_response({"object": "list", "data": cards})

    async def show_model(self, request: Request) -> Response:
        name = request.path_params["name"]
        return json_response(self._card(name, self._models.offer_named(name)))

    async def health(self, request: Request) -> Response:
        for model in self._models.loaded.values():
            if isinstance(model, Model):
                model.stats  # noqa: B018 (It raises if the model is closed.)
        return json_response({"status": "ok"})

    async def show_metrics(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _card(self, name: str, offer: Offer) -> Json:
        model = self._models.loaded.get(name)
        return {
            "id": name,
            "object": "model",
            "created": self._since,
            "owned_by": "trueno",
            "kind": "generator" if offer.kind is Model else "encoder",
            "loaded": model is not None,
            # It depends on the memory that is free when the model is loaded.
            "max_model_len": model.context if model else None,
        }
