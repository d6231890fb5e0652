from contextlib import ExitStack, contextmanager

import trueno
from tests.support import targets
from trueno.backends.selection import DeviceChain
from trueno.llm.inspection import inspect
from trueno.llm.model import engine_of

EXACT = {"kv_dtype": "f32", "context": 128}


def limit_for(path, share, context, kv_dtype, **_):
    """A `memory_limit` that leaves room for about this share of a model's weights and state."""
    report = inspect(path, context, kv_dtype)
    chain = DeviceChain.of(targets.shared_device("native"))
    (whole,) = report.placer(chain).layout().placement.shares
    return int((whole.temporaries + share * (whole.weights + report.need.state)) * 16 / 15)


@contextmanager
def split_model(path, names, share=0.6, activations="f32", **options):
    """On new devices of these targets, of which all but the last hold that share of the model."""
    options = EXACT | options
    limits = [limit_for(path, share, **options)] * (len(names) - 1) + [None]
    with ExitStack() as stack:
        devices = [
            stack.enter_context(targets.open_target(name, activations=activations, memory_limit=x))
            for name, x in zip(names, limits, strict=True)
        ]
        with trueno.llm.load(path, devices, **options) as model:
            assert model.devices == tuple(devices), model.placement
            yield model


def plans_of(model):
    return engine_of(model).runner._plans
