"""Published networks as ONNX files, downloaded or exported on first use, and ONNX Runtime."""

import os
import warnings

from filelock import FileLock

from tests.support import CACHE

FOLDER = CACHE / "networks"
DOWNLOADED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "whisper-decoder": ("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}
#: The repository, the shape of an input, and the axes of it that are free.
EXPORTED = {
    "resnet": ("microsoft/resnet-50", (2, 3, 224, 224), (0, 2, 3)),
    "vit": ("google/vit-base-patch16-224", (2, 3, 224, 224), (0,)),
    "whisper": ("openai/whisper-tiny", (2, 80, 3000), (0,)),
}


def real_network(name):
    if name in DOWNLOADED:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(*DOWNLOADED[name])
        return cached if isinstance(cached, str) else hf_hub_download(*DOWNLOADED[name])
    path, done = FOLDER / f"{name}.onnx", FOLDER / f"{name}.done"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(FOLDER / f"{name}.lock"):
        if not done.exists():
            _export(path, *EXPORTED[name])
            done.touch()
    return str(path)


def _export(path, repository, shape, free):
    import torch
    import transformers

    if "whisper" in repository:
        module = transformers.AutoModel.from_pretrained(repository).encoder
    else:
        module = transformers.AutoModelForImageClassification.from_pretrained(repository)
    sizes = (dict.fromkeys(free, torch.export.Dim.DYNAMIC),)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(), (torch.zeros(shape),), path, dynamic_shapes=sizes, verbose=False
        )


def onnx_runtime():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    return onnxruntime


def oracle(model):
    """ONNX Runtime on the CPU, as a function from inputs to outputs. It fuses nothing."""
    runtime = onnx_runtime()
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    source = model if isinstance(model, str) else model.SerializeToString()
    session = runtime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))
