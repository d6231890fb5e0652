// Thread i of a probe reads words of x, and writes row i of out.
#takes WITH_SUBGROUP_SIZE=False
#include "include/entry.wgsl" WITH_SUBGROUP_SIZE

var<storage, read> x: array<u32>;
var<storage, read_write> out: array<array<u32, 8>>;
