// Rows of a matrix in any weight FORMAT, as float32. A thread decodes one quad.
// When the matrix is split, each piece has a launch, which fills the rows that it holds.
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/fault.cu"
#include "include/quads.cu" ALIGNED
#include "include/weights.cu" [FORMAT]

#buffer const void* w
#buffer const int* ids
#buffer float* out
#buffer int2* fault

extern "C" __global__ void __launch_bounds__(THREADS) get_rows(${parameters()}) {
    follow_earlier_kernels();
    const Weights<${FORMAT.upper()}> weights{w, w_plane, w_rows};
    const u32 quads = ceil_div(columns, 4), index = blockIdx.x * THREADS + threadIdx.x;
    const u32 item = index / quads, column = index % quads * 4;
    if (item >= count) return;
    const u32 id = ids[item], row = id - w_first;
    out += item * columns + column;
    if (id >= all_rows) {
        report(fault, check, id);
        store_quad(out, columns - column, {});
    } else if (row < w_rows) {
        const auto packed = weights.load_at<ALIGNED>(row, column, columns);
        store_quad(out, columns - column, weights.floats<ALIGNED>(packed, column));
    }
}
