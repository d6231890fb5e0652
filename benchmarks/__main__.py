"""Runs `trueno bench`, and its peers and the memory checks in the same run."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence

from benchmarks import arrays, counts, llama_cpp, onnx_runtime, resources
from trueno import Device, bench
from trueno.bench import models, networks
from trueno.bench.plan import ModelFile, Plan, Scale
from trueno.bench.report import Engine, Figure, Report, Skipped
from trueno.cli import bench as command
from trueno.cli.console import exit_status, warn
from trueno.core.errors import UnsupportedError

REAL_MODEL = "smolwide-q4_k_m"
_NEED_A_MODEL = {*models.SECTIONS, *resources.MODEL_SECTIONS}


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(prog="python -m benchmarks", description=__doc__)
    command.add_arguments(parser, (*bench.SECTIONS, *resources.SECTIONS, networks.SECTION))
    parser.add_argument("--no-peers", action="store_true", help="measure trueno alone")
    parser.add_argument("--counts", action="store_true", help="launches and bytes, and no times")
    arguments = parser.parse_args(argv)
    return exit_status(lambda: (_count if arguments.counts else _time)(arguments))


def _count(arguments: Namespace) -> int:
    if arguments.profile or arguments.trace or arguments.only or arguments.model:
        raise UnsupportedError("--counts takes no MODEL, --only, --profile or --trace")
    with counts.opened_devices(arguments) as devices:
        plan = Plan(Scale(), sections=())
        return command.publish(arguments, devices, plan, lambda _: counts.measure(devices))


def _time(arguments: Namespace) -> int:
    if counts.simulator():
        raise UnsupportedError("times on the CUDA simulator mean nothing; use --counts")
    if not arguments.no_peers:
        llama_cpp.share_software_adapter()
    with command.opened_devices(arguments) as devices:
        network = command.given_network(arguments)
        if network and (arguments.profile or arguments.trace):
            return command.publish_network(arguments, devices, network)
        if network:
            arguments.model, arguments.only = None, [networks.SECTION]
        given = command.given_models(arguments)
        if not given and _NEED_A_MODEL & set(arguments.only or arguments.sections):
            given = _real_model()
        plan = command.make_plan(arguments, devices, given)

        def measure(report: Report) -> Iterator[Figure | Skipped]:
            yield from bench.measure(devices, plan)
            yield from resources.measure(devices, plan)
            if plan.wants(networks.SECTION):
                chosen, peer = [network] if network else [], not arguments.no_peers
                yield from onnx_runtime.measure(devices, chosen, plan.scale.samples, peer)
            if not arguments.no_peers:
                yield from arrays.measure(devices, plan)
                yield from llama_cpp.measure(devices, plan)
                yield from ratios(devices, report.figures.copy())

        return command.publish(arguments, devices, plan, measure)


def ratios(devices: Sequence[Device], figures: Sequence[Figure]) -> Iterator[Figure]:
    """Each rate of trueno's over that of each peer which did the same work."""
    ours = {Engine.of(device).name for device in devices}
    for peer in (f for f in figures if f.engine not in ours and f.section != "vocabulary"):
        for own in (f for f in figures if f.engine in ours):
            same = (own.subject, own.name, own.unit) == (peer.subject, peer.name, peer.unit)
            # A GEMM has two units, and one ratio.
            if same and own.unit != "GFLOP/s":
                engine, name = Engine(own.engine, own.measured_on), f"{own.name} / {peer.engine}"
                yield engine.figure("ratios", own.subject, name, own.value / peer.value, "x")


def _real_model() -> list[ModelFile]:
    """Building it takes the test tools, llama.cpp and a download, any of which may be missing."""
    try:
        import pytest

        from tests.support.models import real_model
    except ImportError as error:
        warn(f"{REAL_MODEL} is left out: {error}; install trueno's dev extra")
        return []
    try:
        return [ModelFile(REAL_MODEL, real_model(REAL_MODEL))]
    except (Exception, pytest.fail.Exception) as error:
        warn(f"{REAL_MODEL} is left out: {error}")
        return []


if __name__ == "__main__":
    sys.exit(main())
