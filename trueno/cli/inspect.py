"""Say whether a model will run and how much memory it needs, without downloading its weights."""

import warnings
from argparse import ArgumentParser, Namespace
from collections import Counter

from trueno.backends.selection import open_fastest
from trueno.cli import options
from trueno.core.sizes import size_text
from trueno.llm.inspection import inspect
from trueno.llm.models.memory import Need
from trueno.llm.models.state import Kv, LayerState, SharedKv
from trueno.runtime.executor import usable_bytes


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    options.add_load_options(parser)
    options.add_device_options(parser)


def run(arguments: Namespace) -> int:
    report = inspect(arguments.model, arguments.context, arguments.kv_dtype, arguments.quantize)
    facts: dict[str, object] = {}
    if blueprint := report.blueprint:
        kinds = Counter(map(_kind, blueprint.states))
        facts["architecture"] = blueprint.architecture.name
        facts["layers"] = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        facts["trained context"] = f"{blueprint.trained_context:,} tokens"
    if report.parameters:
        facts["weights"] = f"{report.parameters:,} in {', '.join(report.formats)}"
    facts["memory"] = report.need
    if report.need:
        _check_fit(report.need, arguments, report.problems)
    for name, value in facts.items():
        if value:
            print(f"{name:17}{value}")
    print(f"{arguments.model} {'will not run:' if report.problems else 'will run.'}")
    for problem in report.problems:
        print(f"- {problem}")
    return 1 if report.problems else 0


def _check_fit(need: Need, arguments: Namespace, problems: list[str]) -> None:
    with (
        warnings.catch_warnings(action="ignore"),
        open_fastest(options.configuration(arguments)) as device,
    ):
        free = usable_bytes(device)
    if free is not None and need.weights + need.state > free:
        problems.append(
            f"it will not fit here: {device.info.name} has {size_text(free)} free; "
            "use a smaller --context or quantization"
        )


def _kind(state: LayerState) -> str:
    if isinstance(state, Kv):
        return f"with a window of {state.window:,}" if state.window else "with full attention"
    return "sharing another's cache" if isinstance(state, SharedKv) else "recurrent"
