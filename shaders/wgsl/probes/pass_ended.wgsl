// The last dispatch of every pass. If a driver kills the pass, the count falls short.
var<storage, read_write> passes: u32;

@compute @workgroup_size(1)
fn main() {
    passes += 1u;
}
