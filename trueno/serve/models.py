"""The models that a server offers. Every request gets its model through `Models.use`.

A model is loaded when it is first asked for. If memory is short then, others are unloaded: first
the idle ones, starting with the one that was used longest ago, and then those in use, once their
requests have ended. Loading and unloading happen one at a time, in the order of the requests.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from trueno.core.errors import InvalidTypeError, OutOfMemoryError, TruenoError
from trueno.llm.encoder import DecoderEncoder, Encoder
from trueno.llm.model import Model
from trueno.serve.errors import Refusal, log

M = TypeVar("M", bound=Model | Encoder)


@dataclass(frozen=True)
class Served(Generic[M]):
    name: str
    model: M
    #: For requests that don't set them: options of `generate`, or an encoder's `truncate`.
    defaults: Mapping[str, Any]


class Offer(Protocol):
    """A model that the server can load. Its methods may be slow, and are called in a thread."""

    @property
    def kind(self) -> type[Model | Encoder]: ...

    def fits_now(self) -> bool:
        """Whether memory holds it beside what is loaded. It raises if even no other would help."""

    def open(self) -> AbstractContextManager[Served[Any]]:
        """Load it, until the block ends."""


@dataclass(frozen=True)
class _AlreadyLoaded:
    """The offer of a model that its owner has loaded, and will close."""

    served: Served[Any]

    @property
    def kind(self) -> type[Model | Encoder]:
        if isinstance(self.served.model, DecoderEncoder):
            return DecoderEncoder
        return Model if isinstance(self.served.model, Model) else Encoder

    def fits_now(self) -> bool:
        return True

    def open(self) -> AbstractContextManager[Served[Any]]:
        return nullcontext(self.served)


@dataclass
class _Stay:
    """One stay of a model in memory, from the first request for it until it is unloaded."""

    offer: Offer
    served: Served[Any] | None = None
    loading: "asyncio.Task[None] | None" = None
    #: The requests that hold the model, or wait for it.
    users: int = 0
    last_used: float = 0.0
    user_left: asyncio.Event = field(default_factory=asyncio.Event)
    resources: ExitStack = field(default_factory=ExitStack)

    def open(self) -> None:
        self.served = self.resources.enter_context(self.offer.open())


class Models:
    def __init__(self, offers: Callable[[], Mapping[str, Offer]]) -> None:
        """`offers` is asked anew for each request, since models may be pulled meanwhile."""
        self.offers = offers
        self._stays: dict[str, _Stay] = {}
        self._turn = asyncio.Lock()

    @property
    def loaded(self) -> dict[str, Model | Encoder]:
        return {name: stay.served.model for name, stay in self._stays.items() if stay.served}

    def load_those_that_fit(self) -> None:
        """Before the first request."""
        for name, offer in self.offers().items():
            if not self._stays or offer.fits_now():
                self._stays[name] = stay = _Stay(offer)
                stay.open()

    def close(self) -> None:
        while self._stays:
            self._stays.popitem()[1].resources.close()

    def offer_named(self, name: str) -> Offer:
        offers = self.offers()
        if name not in offers:
            message = f"no model is called {name[:80]!r}; {_choices(offers)}"
            raise Refusal(404, message, "model", "model_not_found")
        return offers[name]

    @asynccontextmanager
    async def use(
        self, name: str | None, *kinds: type[M], any_name: bool = False
    ) -> AsyncIterator[Served[M]]:
        """Hold a model of one of these kinds until a response has ended.

        Where there is only one, a request need not name it, and with `any_name` may name another.
        """
        name = self._meant(name, kinds, any_name)
        if name not in self._stays:
            self._stays[name] = new = _Stay(self.offer_named(name))
            new.loading = asyncio.create_task(self._load(name, new))
            # If every request has left by the time that it fails, nobody else reads the error.
            new.loading.add_done_callback(lambda task: task.cancelled() or task.exception())
        stay = self._stays[name]
        stay.users += 1
        try:
            if stay.loading:
                await asyncio.shield(stay.loading)  # Others may be waiting for it too.
            assert stay.served
            served, both = stay.served, stay.served.model
            if isinstance(both, DecoderEncoder) and not isinstance(both, kinds):
                served = Served(name, await asyncio.to_thread(lambda: both.model), {})
            yield served
        finally:
            stay.users -= 1
            stay.last_used = time.monotonic()
            stay.user_left.set()

    def _meant(self, name: str | None, kinds: tuple[type, ...], any_name: bool) -> str:
        offers = self.offers()
        fitting = [known for known, offer in offers.items() if offer.kind in kinds]
        kinds = (*kinds, DecoderEncoder)  # It serves as either, but gives way to the others.
        fitting = fitting or [known for known, offer in offers.items() if offer.kind in kinds]
        if len(fitting) == 1 and (name is None or (any_name and name not in offers)):
            return fitting[0]
        if name is None:
            raise Refusal(400, f"model is missing; {_choices(offers)}", "model")
        if (kind := self.offer_named(name).kind) not in kinds:
            what = "is an encoder, and writes no text" if kind is Encoder else "is no encoder"
            raise Refusal(400, f"model {name!r} {what}", "model")
        return name

    async def _load(self, name: str, stay: _Stay) -> None:
        try:
            async with self._turn:
                if stay.users:  # They may all have left while another model was loading.
                    await self._make_room_and_open(stay)
                    log.info("loaded %s", name)
        except TruenoError as error:
            # The cause may name a path of this machine, which is for the log alone.
            log.error("cannot load %s: %s", name, error)
            cause = "it does not fit" if isinstance(error, OutOfMemoryError) else "see the log"
            raise Refusal(500, f"cannot load the model {name!r}: {cause}", "model") from None
        finally:
            stay.loading = None
            if not stay.served:
                self._stays.pop(name, None)

    async def _make_room_and_open(self, stay: _Stay) -> None:
        while self.loaded and not await asyncio.to_thread(stay.offer.fits_now):
            await self._unload_one()
        while not stay.served:
            try:
                await asyncio.to_thread(stay.open)
            except OutOfMemoryError:  # The estimate was too low.
                if not self.loaded:
                    raise
                await self._unload_one()

    async def _unload_one(self) -> None:
        def reluctance(name: str) -> tuple[bool, float]:
            return self._stays[name].users > 0, self._stays[name].last_used

        name = min(self.loaded, key=reluctance)
        # From here on, a new request for it waits for its own turn, so this stay is sure to end.
        stay = self._stays.pop(name)
        while stay.users:
            stay.user_left.clear()
            await stay.user_left.wait()
        await asyncio.to_thread(stay.resources.close)
        log.info("unloaded %s", name)


def of_loaded(
    models: Mapping[str, Model | Encoder], defaults: Mapping[str, Mapping[str, Any]]
) -> Models:
    if not isinstance(models, Mapping) or not all(
        isinstance(name, str) and isinstance(m, Model | Encoder) for name, m in models.items()
    ):
        raise InvalidTypeError('give loaded models by name, as {"name": trueno.llm.load(...)}')
    offers = {
        name: _AlreadyLoaded(Served(name, model, defaults.get(name, {})))
        for name, model in models.items()
    }
    offered = Models(lambda: offers)
    offered.load_those_that_fit()
    return offered


def _choices(offers: Mapping[str, Offer]) -> str:
    return f"there are: {', '.join(offers)}" if offers else "the server has none"
