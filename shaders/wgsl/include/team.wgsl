// Adds up VALUES sums across each team of LANES adjacent threads. Lane i ends up owning the totals
// i, i + LANES, ... The whole workgroup calls `across_team`.
#takes VALUES
const VALUES = ${VALUES}u;
const OWNED = (VALUES + LANES - 1u) / LANES;
alias Sums = array<f32, VALUES>;
alias Owned = array<f32, OWNED>;

#if LANES == 1
fn across_team(sums: Sums, thread: u32, subgroup_size: u32) -> Owned { return sums; }
#else
// The extra column keeps the lanes that add up different sums in different banks.
var<workgroup> lane_sums: array<array<f32, LANES + 1u>, THREADS / LANES * VALUES>;

fn through_shared_memory(sums: Sums, thread: u32) -> Owned {
    let lane = thread % LANES;
    let first = thread / LANES * VALUES;
    workgroupBarrier();
    #pragma unroll
    for (var i = 0u; i < VALUES; i++) { lane_sums[first + i][lane] = sums[i]; }
    workgroupBarrier();
    var owned: Owned;
    #pragma unroll
    for (var k = 0u; k < OWNED; k++) {
        if k * LANES + lane < VALUES {
            #pragma unroll
            for (var other = 0u; other < LANES; other++) { owned[k] += lane_sums[first + k * LANES + lane][other]; }
        }
    }
    return owned;
}

#if "subgroups" in FEATURES and THREADS % 64 == 0
// At each step a lane gives half of its sums away, so eight sums take 9 shuffles and not 40.
fn through_shuffles(sums: Sums, lane: u32) -> Owned {
    var kept = sums;
    #pragma unroll
    for (var apart = 1u; apart < LANES; apart *= 2u) {
        let upper = (lane & apart) != 0u;
        #pragma unroll
        for (var i = 0u; i < VALUES; i += 2u * apart) {
            // A sum that has no partner is its own.
            const partner = select(i, i + apart, i + apart < VALUES);
            let given = select(kept[partner], kept[i], upper);
            kept[i] = select(kept[i], kept[partner], upper) + subgroupShuffleXor(given, apart);
        }
    }
    var owned: Owned;
    #pragma unroll
    for (var k = 0u; k < OWNED; k++) { owned[k] = kept[k * LANES]; }
    return owned;
}

fn across_team(sums: Sums, thread: u32, subgroup_size: u32) -> Owned {
    // A team within a subgroup needs no barrier.
    if subgroup_size >= LANES { return through_shuffles(sums, thread % LANES); }
    return through_shared_memory(sums, thread);
}
#else
fn across_team(sums: Sums, thread: u32, subgroup_size: u32) -> Owned { return through_shared_memory(sums, thread); }
#endif
#endif
