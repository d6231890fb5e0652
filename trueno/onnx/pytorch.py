"""From a PyTorch module to an ONNX model, by PyTorch's own exporter."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trueno.core.errors import InvalidTypeError, UnsupportedError
from trueno.core.optional import require


def export(module: Any, examples: Any, dynamic_shapes: Any) -> Any:
    torch, _ = (require(name, "from_torch", "torch") for name in ("torch", "onnxscript"))
    if not isinstance(module, torch.nn.Module):
        raise InvalidTypeError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")

    def as_tensor(x: object) -> object:
        return torch.from_numpy(x.copy()) if isinstance(x, np.ndarray) else x

    named = examples if isinstance(examples, Mapping) else {}
    listed = examples if isinstance(examples, tuple | list) else [] if named else [examples]
    modes = [(part, part.training) for part in module.modules()]
    try:
        program = torch.onnx.export(
            module.eval(),
            tuple(map(as_tensor, listed)),
            kwargs={name: as_tensor(x) for name, x in named.items()},
            dynamic_shapes=dynamic_shapes,
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UnsupportedError(f"PyTorch cannot export {type(module).__name__}: {cause}") from error
    finally:
        for part, training in modes:
            part.training = training
    return program.model_proto
