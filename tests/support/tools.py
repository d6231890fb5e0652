from trueno.bench.plan import Scale
from trueno.kernels.templates import Shader
from trueno.tune.workloads import Sizes

TINY_SIZES = Sizes(width=256, ffn_width=512, vocabulary=1024, context=2048, layers=2)
TINY_SCALE = Scale(
    rotation_bytes=2**18,
    passes=2,
    matrix=(256, 256),
    gemv_formats=("q4_k",),
    gemm_formats=("f32",),
    gemm_tokens=16,
    decode_tokens=4,
    prompts=(32,),
    contexts=(128,),
    sequences=(1, 2),
    samples=1,
    shapes=("tiny",),
)


def break_kernel(monkeypatch, name, right, wrong, **only_with):
    """Edit a kernel's source, for devices that have not compiled it yet."""
    source = Shader.source

    def edited(shader, language):
        text = source(shader, language)
        if shader.name != name or not all(pair in shader.defines for pair in only_with.items()):
            return text
        assert right in text
        return text.replace(right, wrong)

    monkeypatch.setattr(Shader, "source", edited)
