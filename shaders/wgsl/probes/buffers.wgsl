// Thread i of a probe reads words of x, and writes row i of out.
struct Params {
    groups: u32,
}

#include "include/entry.wgsl"

var<storage, read> x: array<u32>;
var<storage, read_write> out: array<array<u32, 8>>;
