"""What every built-in shader is held to."""

import re
from collections import defaultdict

from tests.compilers.amd import compile_for_amd
from tests.compilers.front_ends import translate
from tests.compilers.windows import compile_with_fxc
from tests.support.profiles import PROFILES

#: The slow ones. Tint, naga and the rules always run.
COMPILERS = ("AMD", "FXC")
#: Of one core, for one shader. FXC's time can explode, which to a user is a hang.
FXC_SECONDS = 60
_HIDERS = "from_bits|bits_of|unknown_zero"
_RULES = {
    "compares a value with itself": r"(?<![\w.])(\w+(?:\.\w+|\[\w+\])*) [!=]= \1(?=\s*[;,){&|])",
    "spells an infinity or a NaN": rf"(?m)^(?!.*(?:{_HIDERS})).*0x[7f]f[8c]00000.*",
}


def find_faults(sources, profile, compilers=(), note=lambda text: None):
    """For a dict of WGSL texts, what is wrong with each that has a fault."""
    faults = defaultdict(str)

    def blame(name, judge, errors):
        if errors:
            faults[name] += f"{judge}: {errors.strip()}\n"

    translations = translate(list(sources.values()), PROFILES[profile].shared_bytes)
    valid = {}
    for (name, source), translation in zip(sources.items(), translations, strict=True):
        blame(name, "Tint", translation.tint)
        blame(name, "naga", translation.naga)
        for rule, pattern in _RULES.items():
            if found := re.search(pattern, source):
                blame(name, "fast math", f"`{found[0].strip()}` {rule}")
        if translation.msl:
            valid[name] = source
    if "AMD" in compilers:
        for name, binary in zip(valid, compile_for_amd(list(valid.values())), strict=True):
            note(f"{name}: AMD: {binary.count()} instructions, {binary}")
            if binary.scratch_bytes:
                blame(name, "AMD", f"it spills {binary.scratch_bytes} bytes to scratch memory")
    if "FXC" in compilers:
        # DirectX offers no subgroups with FXC, so it never gets these variants.
        valid = {k: v for k, v in valid.items() if not re.search(r"subgroup[A-Z]", v)}
        verdicts = compile_with_fxc(list(valid.values()), FXC_SECONDS)
        for name, verdict in zip(valid, verdicts, strict=True):
            note(f"{name}: FXC: {verdict.seconds:.1f} s")
            blame(name, "FXC", verdict.errors)
    return dict(faults)
