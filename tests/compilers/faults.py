"""What every built-in shader is held to."""

from tests.compilers.amd import compile_for_amd
from tests.compilers.front_ends import translate
from tests.compilers.windows import compile_with_fxc

#: A user on DirectX waits this long at most for one shader, on a core like CI's.
FXC_SECONDS = 10


def find_faults(sources, *, fxc=True, amd=True, note=lambda text: None):
    """For a dict of WGSL texts, what is wrong with each that has a fault."""
    faults = {}

    def blame(name, compiler, errors):
        if errors:
            faults[name] = faults.get(name, "") + f"{compiler}: {errors.strip()}\n"

    translated = dict(zip(sources, translate(list(sources.values())), strict=True))
    for name, translation in translated.items():
        blame(name, "Tint", translation.tint)
        blame(name, "naga", translation.naga)
    valid = [name for name in sources if translated[name].msl]
    if amd:
        for name, binary in zip(valid, compile_for_amd([sources[n] for n in valid]), strict=True):
            note(f"{name}: AMD: {binary.count()} instructions, {binary}")
            blame(name, "AMD", binary.scratch_bytes and "it spills to scratch memory")
    if fxc:
        # DirectX has neither subgroups nor f16 with FXC, so it never gets those variants.
        valid = [name for name in valid if not _is_optional(sources[name])]
        verdicts = compile_with_fxc([sources[name] for name in valid], FXC_SECONDS)
        for name, verdict in zip(valid, verdicts, strict=True):
            note(f"{name}: FXC: {verdict.seconds:.1f} s")
            blame(name, "FXC", verdict.errors)
    return faults


def _is_optional(source):
    return "subgroup" in source or "enable f16" in source
