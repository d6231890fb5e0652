// Sorts the tokens' choices by expert, into tiles of at most `tile_tokens`. One block does it all:
// it counts each expert's choices, lays the experts out, and then deals the choices out.
//
// `plan` begins with three words for each of `tiles`: its expert, where in `plan` its slots are,
// and how many it has. Spare tiles have none. An id that is out of range gets no tile.
#include "include/entry.cu"
#include "include/dependent_launch.cu"

#buffer const u32* ids
#buffer u32* plan

extern "C" __global__ void __launch_bounds__(THREADS) group_experts(${parameters()}) {
    follow_earlier_kernels();
    // Each expert's count, and later the place of its next slot.
    __shared__ u32 places[${MOST_EXPERTS}];
    // The tiles and slots of each thread's run of experts.
    __shared__ uint2 totals[THREADS];
    const auto describe = [=](u32 tile, u32 expert, u32 first, u32 count) {
        plan[3 * tile] = expert;
        plan[3 * tile + 1] = first;
        plan[3 * tile + 2] = count;
    };

    const u32 each = ceil_div(experts, THREADS), begin = threadIdx.x * each, end = min(begin + each, experts);
    for (u32 expert = begin; expert < end; expert++) places[expert] = 0;
    __syncthreads();
    for (u32 slot = threadIdx.x; slot < slots; slot += THREADS) {
        if (ids[slot] < experts) atomicAdd(&places[ids[slot]], 1);
    }
    __syncthreads();
    uint2 sizes{};
    for (u32 expert = begin; expert < end; expert++) sizes = {sizes.x + ceil_div(places[expert], tile_tokens), sizes.y + places[expert]};
    totals[threadIdx.x] = sizes;
    __syncthreads();

    u32 tile = 0, place = 3 * tiles, used = 0;
    #pragma unroll 4
    for (u32 other = 0; other < THREADS; other++) {
        if (other < threadIdx.x) tile += totals[other].x, place += totals[other].y;
        used += totals[other].x;
    }
    for (u32 expert = begin; expert < end; expert++) {
        const u32 last = place + places[expert];
        places[expert] = place;
        for (; place < last; place = min(last, place + tile_tokens)) describe(tile++, expert, place, min(tile_tokens, last - place));
    }
    for (u32 spare = used + threadIdx.x; spare < tiles; spare += THREADS) describe(spare, 0, 0, 0);
    __syncthreads();
    for (u32 slot = threadIdx.x; slot < slots; slot += THREADS) {
        if (ids[slot] < experts) plan[atomicAdd(&places[ids[slot]], 1)] = slot;
    }
}
