"""Measure every GPU backend that is present, side by side."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from trueno import bench
from trueno.bench import chart, models, networks
from trueno.bench.plan import ModelFile, Plan, Scale, generated_model
from trueno.bench.report import Figure, Report, Skipped
from trueno.cli import options
from trueno.cli.console import note
from trueno.core.errors import InvalidValueError
from trueno.core.files import atomic_path
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.sources import resolve_model
from trueno.llm.synthetic import SHAPES
from trueno.runtime.device import Device
from trueno.runtime.profile import Profile


def add_arguments(parser: ArgumentParser, sections: Sequence[str] = bench.SECTIONS) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help=f"{options.MODEL_HELP}; or a FILE.onnx")
    options.add_quantize_option(parser)
    add("--quick", action="store_true", help="fewer formats, tokens and models")
    add("--only", type=_some_of(sections), metavar="SECTION,...", help=", ".join(sections))
    add(
        "--shapes",
        type=_some_of([*SHAPES, "none"]),
        action="extend",
        metavar="SHAPE,...",
        help=f"the models to generate: {', '.join(SHAPES)}, or none",
    )
    add(
        "--size",
        type=_named_size,
        action="append",
        default=[],
        metavar="NAME=N",
        help=f"a free size of an ONNX input (1 for its first axis, else {networks.DEFAULT_SIZE})",
    )
    add("--json", type=_target, metavar="FILE", help="write the figures here")
    add("--chart", type=_target, metavar="FILE.svg", help="draw them here")
    add("--profile", action="store_true", help="time each kernel of a step or a run instead")
    add("--trace", type=_target, metavar="FILE", help="write that profile as a Chrome trace")
    options.add_device_options(parser)
    parser.set_defaults(sections=sections)


def run(arguments: Namespace) -> int:
    with opened_devices(arguments) as devices:
        if workload := given_network(arguments):
            return publish_network(arguments, devices, workload)
        plan = make_plan(arguments, devices, given_models(arguments))
        return publish(arguments, devices, plan, lambda report: bench.measure(devices, plan))


@contextmanager
def opened_devices(arguments: Namespace) -> Iterator[list[Device]]:
    with ExitStack() as stack:
        yield [stack.enter_context(d) for d in bench.open_devices(options.configuration(arguments))]


def given_network(arguments: Namespace) -> networks.Workload | None:
    if not str(arguments.model).lower().endswith(".onnx"):
        if arguments.size:
            raise InvalidValueError("--size is for a MODEL that ends in .onnx")
        return None
    for option in ("quantize", "only", "shapes"):
        if getattr(arguments, option):
            raise InvalidValueError(f"--{option} is not for an ONNX model")
    return networks.Workload(Path(arguments.model).stem, arguments.model, dict(arguments.size))


def publish_network(
    arguments: Namespace, devices: Sequence[Device], workload: networks.Workload
) -> int:
    if _profiles(arguments):
        title = f"A run of {workload.name}"
        _profile(devices, title, lambda device: networks.profile(device, workload), arguments.trace)
        return 0
    plan = Plan(Scale.of(software=False, quick=arguments.quick), sections=())

    def measure(report: Report) -> Iterator[Figure]:
        for device in devices:
            yield from networks.measure(device, workload, plan.scale.samples)

    return publish(arguments, devices, plan, measure)


def given_models(arguments: Namespace) -> list[ModelFile]:
    if arguments.model is None:
        return []
    path = resolve_model(arguments.model, arguments.quantize, progress=True)
    GgufFile.open(path)  # A bad file should fail now, not after minutes of other sections.
    return [ModelFile(path.stem, path)]


def make_plan(arguments: Namespace, devices: Sequence[Device], given: list[ModelFile]) -> Plan:
    software = any(device.info.is_software for device in devices)
    scale = Scale.of(software=software, quick=arguments.quick)
    sections = arguments.only or (() if _profiles(arguments) else arguments.sections)
    shapes = arguments.shapes or (() if given and (software or arguments.quick) else scale.shapes)
    shapes = [shape for shape in dict.fromkeys(shapes) if shape != "none"]
    if not Plan(scale, sections).wants(*models.SECTIONS):
        shapes = shapes[:1] if _profiles(arguments) and not given else []
    if _profiles(arguments) and not (given or shapes):
        raise InvalidValueError("--profile needs a MODEL, or a shape other than none")
    if shapes:
        note(f"preparing generated models: {', '.join(shapes)}")
    return Plan(scale, sections, [*given, *map(generated_model, shapes)])


def publish(
    arguments: Namespace,
    devices: Sequence[Device],
    plan: Plan,
    measure: Callable[[Report], Iterable[Figure | Skipped]],
) -> int:
    """Measure, and then print and write what there is, also after Ctrl-C."""
    report = Report.on(devices)
    try:
        for result in measure(report):
            report.add(result)
            note(str(result))
    finally:
        if report.figures:
            for path, render in ((arguments.json, Report.json), (arguments.chart, chart.draw)):
                if path:
                    with atomic_path(path) as partial:
                        partial.write_text(render(report), "utf-8")
            print(report.table(), flush=True)
    if _profiles(arguments):
        file = plan.models[0]
        title = f"A decode step of {file.name}"
        _profile(devices, title, lambda device: models.profile_step(device, file), arguments.trace)
    elif not report.figures:
        raise InvalidValueError("nothing was measured; choose other sections or a model")
    return 0


def _profiles(arguments: Namespace) -> bool:
    return bool(arguments.profile or arguments.trace)


def _profile(
    devices: Sequence[Device], title: str, timed: Callable[[Device], Profile], trace: Path | None
) -> None:
    for device in devices:
        profile = timed(device)
        print(f"\n{title}: {profile.table()}", flush=True)
        if trace:
            path = trace.with_stem(f"{trace.stem}-{device.info.backend}") if devices[1:] else trace
            profile.save_trace(path)
            note(f"wrote {path}")


def _some_of(valid: Sequence[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        chosen = text.lower().replace(",", " ").split()
        for name in chosen or [text]:
            if name not in valid:
                raise ArgumentTypeError(f"{name!r} is not one of {', '.join(valid)}")
        return chosen

    return names


def _named_size(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not (name and size.isdecimal()):
        raise ArgumentTypeError(f"{text!r} is not NAME=N")
    return name, int(size)


def _target(text: str) -> Path:
    if (path := Path(text).expanduser()).is_dir():
        raise ArgumentTypeError(f"{text} is a folder")
    return path
