// The sum and the maximum of a value over the workgroup, returned to every thread. Two levels of
// serial work cost fewer barriers than a tree, and need no subgroups.
const SIDE = ${16 if THREADS > 64 else 8}u;
var<workgroup> from_threads: array<f32, THREADS>;
var<workgroup> from_columns: array<f32, SIDE>;

fn combined(a: f32, b: f32, is_sum: bool) -> f32 { return select(max(a, b), a + b, is_sum); }

fn across_workgroup(value: f32, thread: u32, is_sum: bool) -> f32 {
    from_threads[thread] = value;
    workgroupBarrier();
    var result = value;
    if thread < SIDE {
        #pragma unroll
        for (var offset = SIDE; offset < THREADS; offset += SIDE) { result = combined(result, from_threads[thread + offset], is_sum); }
        from_columns[thread] = result;
    }
    workgroupBarrier();
    result = from_columns[0];
    #pragma unroll
    for (var column = 1u; column < SIDE; column++) { result = combined(result, from_columns[column], is_sum); }
    return result;
}

fn workgroup_sum(value: f32, thread: u32) -> f32 { return across_workgroup(value, thread, true); }
fn workgroup_max(value: f32, thread: u32) -> f32 { return across_workgroup(value, thread, false); }
