"""From a PyTorch module to an ONNX model, by PyTorch's own exporter."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from trueno.core.errors import InvalidTypeError, UnsupportedError
from trueno.core.optional import require
from trueno.graph.op import Array
from trueno.onnx.elements import is_float
from trueno.onnx.network import Network

#: As a share of a result's largest value: far above rounding, and far below a wrong formula.
_TOLERANCE, _TOLERANCE_OF_16_BITS = 1e-2, 5e-2
#: For a result that is nothing but rounding, as the norm of equal values is.
_NEGLIGIBLE = 1e-3


class Export:
    """A module's ONNX model, and what the module itself makes of the examples."""

    def __init__(self, module: Any, examples: Any, dynamic_shapes: Any) -> None:
        self._torch = require("torch", "from_torch", "torch")
        require("onnxscript", "from_torch", "torch")
        self._trees = self._torch.utils._pytree
        self._module, self._name = module, type(module).__name__
        if not isinstance(module, self._torch.nn.Module):
            raise InvalidTypeError(f"from_torch takes a torch.nn.Module, not {self._name}")
        self._examples = self._as_arguments(examples)
        self.model = self._exported(dynamic_shapes)

    def compare_with(self, network: Network) -> None:
        """PyTorch exports some options of some ops wrongly, and says nothing."""
        torch = self._torch
        # On copies, and with the caller's random numbers left as they are.
        args, kwargs = self._trees.tree_map_only(torch.Tensor, torch.clone, self._examples)
        with _evaluating(self._module), torch.no_grad(), torch.random.fork_rng(devices=[]):
            generator = torch.random.get_rng_state()
            returned = self._module(*args, **kwargs)
            if not torch.equal(generator, torch.random.get_rng_state()):
                return  # It draws random numbers, which no other runtime repeats.

        names = [info.name for info in network.inputs]
        inputs = self._arrays(self._examples, len(names))
        results = network.run_sync(dict(zip(names, inputs, strict=False)))
        expected = self._arrays(returned, len(results))
        for (name, result), wanted in zip(results.items(), expected, strict=False):
            if difference := _difference(result, wanted):
                raise UnsupportedError(
                    f"the export of {self._name} is not the module: on the examples, "
                    f"its output {name!r} has {difference}"
                )

    def _as_arguments(self, examples: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def as_tensor(x: object) -> object:
            return self._torch.from_numpy(x.copy()) if isinstance(x, np.ndarray) else x

        if isinstance(examples, Mapping):
            return (), {name: as_tensor(x) for name, x in examples.items()}
        if isinstance(examples, tuple | list):
            return tuple(map(as_tensor, examples)), {}
        return (as_tensor(examples),), {}

    def _exported(self, dynamic_shapes: Any) -> Any:
        args, kwargs = self._examples
        try:
            with _evaluating(self._module):
                program = self._torch.onnx.export(
                    self._module,
                    args,
                    kwargs=kwargs,
                    dynamic_shapes=dynamic_shapes,
                    dynamo=True,
                    verbose=False,
                )
        except self._torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UnsupportedError(f"PyTorch cannot export {self._name}: {cause}") from error
        return program.model_proto

    def _arrays(self, tree: Any, count: int) -> list[Array]:
        """The `count` leaves that the model has: the tensors, and maybe the integers too."""
        torch, leaves = self._torch, self._trees.tree_leaves(tree)
        chosen = [x for x in leaves if isinstance(x, torch.Tensor)]
        if len(chosen) < count:
            chosen = [torch.as_tensor(x) for x in leaves if type(x) is int or torch.is_tensor(x)]
        arrays = []
        for tensor in chosen:
            # ONNX has no complex numbers, and NumPy no bfloat16.
            real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            arrays.append((real.double() if real.is_floating_point() else real).numpy(force=True))
        return arrays


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
        yield
    finally:
        for part, training in modes:
            part.training = training


def _difference(found: Array, expected: Array) -> str | None:
    if found.shape != expected.shape:
        return f"the shape {found.shape} in place of {expected.shape}"
    tolerance = 0.0
    if is_float(found.dtype):
        share = _TOLERANCE if found.itemsize > 2 else _TOLERANCE_OF_16_BITS
        largest = abs(expected[np.isfinite(expected)]).max(initial=0)
        found, tolerance = found.astype(np.float64), max(share * largest, _NEGLIGIBLE)
    is_wrong = ~np.isclose(found, expected, rtol=0, atol=tolerance, equal_nan=True)
    if is_wrong.any():
        return f"{found[is_wrong][0]:g} in place of {expected[is_wrong][0]:g}"
    return None
