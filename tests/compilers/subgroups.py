"""A program that runs each case of `trueno check` that uses subgroups, on subgroups of a size."""

import sys

import trueno
from tests.compilers.collect import collecting, without_running
from tests.support import targets
from tests.support.guards import compute
from trueno.check.cases import all_cases
from trueno.check.compare import check

SIZE = """
var<storage, read> x: array<f32>;
var<storage, read_write> out: array<f32>;
@compute @workgroup_size(64)
fn main() { out[0] = subgroupAdd(x[0]); }
"""


def uses_subgroups(device, case):
    with collecting() as sources, without_running():
        list(check(device, [case]))
    return any("subgroupShuffle" in text or "subgroupAdd" in text for text in sources.values())


if __name__ == "__main__":
    with targets.open_profile("apple") as device:
        kernel = trueno.CustomOp("size", inputs=("x",), shape=lambda x: x, wgsl=SIZE, threads=64)
        assert compute(device, lambda b: b.apply(kernel, b.upload([1.0]))) == int(sys.argv[1])
        outcomes = list(check(device, [x for x in all_cases() if uses_subgroups(device, x)]))
    assert outcomes and all(x.passed for x in outcomes), [*map(str, outcomes)]
    print(len(outcomes), "cases passed")
