"""The models that a server offers. Every request gets its model through `Models.use`."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from trueno.llm.encoder import Encoder
from trueno.llm.model import Model
from trueno.serve.errors import Refusal

M = TypeVar("M", bound=Model | Encoder)


@dataclass(frozen=True)
class Served(Generic[M]):
    name: str
    model: M
    #: Options of `generate`, for requests that don't set them.
    defaults: Mapping[str, Any]


class Models:
    def __init__(
        self, models: Mapping[str, Model | Encoder], defaults: Mapping[str, Mapping[str, Any]]
    ) -> None:
        self.loaded, self._defaults = dict(models), defaults

    @property
    def names(self) -> list[str]:
        return list(self.loaded)

    def context_of(self, name: str) -> int:
        return self._named(name).context

    @asynccontextmanager
    async def use(
        self, name: str | None, *kinds: type[M], any_name: bool = False
    ) -> AsyncIterator[Served[M]]:
        """Hold a model of one of these kinds until a response has ended.

        Where there is only one, a request need not name it, and with `any_name` may name another.
        """
        fitting = [known for known, model in self.loaded.items() if isinstance(model, kinds)]
        if name is None or (any_name and name not in self.loaded):
            name = fitting[0] if len(fitting) == 1 else name
        if name is None:
            raise Refusal(400, f"model is missing; there are: {', '.join(self.names)}", "model")
        model: Any = self._named(name)
        if name not in fitting:
            is_encoder = isinstance(model, Encoder)
            what = "is an encoder, and writes no text" if is_encoder else "is no encoder"
            raise Refusal(400, f"model {name!r} {what}", "model")
        yield Served(name, model, self._defaults.get(name, {}))

    def _named(self, name: str) -> Model | Encoder:
        if name not in self.loaded:
            message = f"no model is called {name[:80]!r}; there are: {', '.join(self.names)}"
            raise Refusal(404, message, "model", "model_not_found")
        return self.loaded[name]
