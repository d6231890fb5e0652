"""llama.cpp's own benchmarks, on the same files and the same adapter as trueno's."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence

from tests.support import LLAMA_CPP
from trueno import Device
from trueno.bench.models import RATE, prompt_name, sequences_name
from trueno.bench.plan import ModelFile, Plan
from trueno.bench.report import Engine, Figure, Skipped, or_skipped
from trueno.core.errors import DeviceError, MissingFileError, TruenoError
from trueno.runtime.driver import DeviceInfo

_APIS = {"wgpu": "Vulkan", "cuda": "CUDA"}
_DEVICE_LINE = re.compile(r"^\s*((Vulkan|CUDA)\d+): (.+) \(\d+ MiB", re.MULTILINE)
# It ignores a software adapter unless told, and lavapipe's cooperative matrices are emulated.
_ON_SOFTWARE = {
    "GGML_VK_VISIBLE_DEVICES": "0",
    "GGML_VK_DISABLE_COOPMAT": "1",
    "GGML_VK_DISABLE_COOPMAT2": "1",
}
_PUBLISHED = Engine("llama.cpp CUDA, published", "an H100, with Llama-2-7B Q4_0; not measured here")
_PUBLISHED_TOKENS_PER_S = 270


def share_software_adapter() -> None:
    """With no GPU, give both sides the lavapipe that llama.cpp needs. Call it before wgpu loads."""
    drivers = sorted((LLAMA_CPP / "share/vulkan/icd.d").glob("lvp_icd*.json"))
    if not drivers or {"VK_DRIVER_FILES", "VK_ICD_FILENAMES"} & os.environ.keys():
        return
    probe = "import trueno; print(all(info.is_software for info in trueno.list_devices()))"
    found = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    if found.stdout.strip() == "True":
        os.environ["VK_DRIVER_FILES"] = str(drivers[0])


def measure(devices: Sequence[Device], plan: Plan) -> Iterator[Figure | Skipped]:
    if not plan.models or not plan.wants("decode", "prompt", "sequences"):
        return
    for device in (device for device in devices if device.info.backend in _APIS):
        try:
            peer = Peer(device)
        except TruenoError as error:
            yield Skipped(f"llama.cpp {_APIS[device.info.backend]}", str(error))
            yield from _published(device.info, plan)
            continue
        for file in plan.models:
            yield from or_skipped(f"{file.name} in {peer.engine.name}", peer.figures(file, plan))


def _published(info: DeviceInfo, plan: Plan) -> Iterator[Figure]:
    for file in plan.models if info.backend == "cuda" and plan.wants("decode") else ():
        if file.name.startswith("llama-2-7b-q4_0"):
            yield _PUBLISHED.figure("decode", file.name, "decode", _PUBLISHED_TOKENS_PER_S, RATE)


class Peer:
    def __init__(self, device: Device) -> None:
        info, api = device.info, _APIS[device.info.backend]
        self.environment = os.environ | (_ON_SOFTWARE if info.is_software else {})
        listed = _DEVICE_LINE.findall(self._run("llama-bench", "--list-devices"))
        same = [key for key, kind, name in listed if kind == api and info.name.startswith(name)]
        if not same or (api == "Vulkan" and api not in info.name):
            raise DeviceError(f"this build has no {api} device that is {info.name}")
        self.placement = ["-dev", same[0], "-ngl", "99"]
        if info.is_software:  # Its CPU threads would only spin on the cores that the adapter needs.
            self.placement += ["-t", "1"]
        self.engine = Engine(f"llama.cpp {api}", Engine.of(device).measured_on)

    def figures(self, file: ModelFile, plan: Plan) -> Iterator[Figure]:
        scale, common = plan.scale, ["-m", file.path, *self.placement]
        if plan.wants("decode", "prompt"):
            prompts = _listed(scale.prompts) if plan.wants("prompt") else 0
            tokens = scale.decode_tokens if plan.wants("decode") else 0
            sizes = ["-p", prompts, "-n", tokens, "-r", scale.samples]
            for row in _records(self._run("llama-bench", *common, *sizes, "-o", "jsonl")):
                count, rate = row["n_prompt"], statistics.median(row["samples_ts"])
                section, name = ("prompt", prompt_name(count)) if count else ("decode", "decode")
                yield self.engine.figure(section, file.name, name, rate, RATE)
        if plan.wants("sequences"):
            # It has no repetitions of its own, so each count is listed again. The first warms up.
            counts = [count for count in scale.sequences for _ in range(1 + scale.samples)]
            sizes = ["-c", 4096, "-npp", 1, "-ntg", scale.decode_tokens, "-npl", _listed(counts)]
            printed = self._run("llama-batched-bench", *common, *sizes, "--output-format", "jsonl")
            alone = None
            for count in scale.sequences:
                rates = [row["speed_tg"] for row in _records(printed) if row["pl"] == count]
                name, rate = sequences_name(count), statistics.median(rates[1:])
                found = self.engine.figure("sequences", file.name, name, rate, RATE)
                yield found.against(alone.value, "one") if alone else found
                alone = alone or found

    def _run(self, name: str, *arguments: object) -> str:
        done = subprocess.run(
            [program(name), *map(str, arguments)],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            last_words = " ".join(done.stderr.splitlines()[-2:])
            raise DeviceError(f"{name} exited with {done.returncode}: {last_words}")
        return done.stdout


def program(name: str) -> str:
    """A build on PATH comes first: it may have CUDA, which the one for the tests lacks."""
    found = shutil.which(name) or shutil.which(name, path=LLAMA_CPP / "bin")
    if found is None:
        raise MissingFileError(f"{name} is neither on PATH nor in {LLAMA_CPP / 'bin'}")
    return found


def _records(printed: str) -> list[dict]:
    return [json.loads(line) for line in printed.splitlines() if line.startswith("{")]


def _listed(values: Sequence[int]) -> str:
    return ",".join(map(str, values))
