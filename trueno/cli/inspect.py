"""Say whether a model will run and how much memory it needs, without downloading its weights."""

import warnings
from argparse import ArgumentParser, Namespace
from collections import Counter

from trueno.cli import options
from trueno.core.errors import OutOfMemoryError
from trueno.llm.inspection import Report, inspect
from trueno.llm.models.state import Kv, LayerState, SharedKv
from trueno.llm.placement.layout import Layout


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
    layout = _layout(report, arguments)
    if layout:
        facts["context here"] = f"{layout.budget.context:,} tokens"
    for name, value in facts.items():
        if value:
            print(f"{name:17}{value}")
    if layout:
        print(f"\n{layout.placement}\n")
    print(f"{arguments.model} {'will not run:' if report.problems else 'will run.'}")
    for problem in report.problems:
        print(f"- {problem}")
    return 1 if report.problems else 0


def _layout(report: Report, arguments: Namespace) -> Layout | None:
    """Where the model would lie on this machine. If nowhere, that joins the report's problems."""
    if report.placer is None:
        return None
    with warnings.catch_warnings(action="ignore"), options.opened_devices(arguments) as chain:
        try:
            return report.placer(chain).layout()
        except OutOfMemoryError as error:
            advice = "use a smaller --context or quantization, or name more devices with --device"
            report.problems.append(f"it will not fit here: {error}; {advice}")
            return None


def _kind(state: LayerState) -> str:
    if isinstance(state, Kv):
        return f"with a window of {state.window:,}" if state.window else "with full attention"
    return "sharing another's cache" if isinstance(state, SharedKv) else "recurrent"
