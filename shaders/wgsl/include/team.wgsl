// Adds up VALUES sums across each team of LANES adjacent threads. Lane i ends up owning the totals
// i, i + LANES, ... The whole workgroup calls it.
#set OWNED = -(-VALUES // LANES)
alias Sums = array<f32, ${VALUES}>;
alias Owned = array<f32, ${OWNED}>;

#if LANES > 1
// The extra column keeps the lanes that add up different sums in different banks.
var<workgroup> lane_sums: array<array<f32, LANES + 1u>, THREADS / LANES * ${VALUES}u>;
#endif

fn across_team(sums: Sums, thread: u32, subgroup_size: u32) -> Owned {
#if LANES == 1
    return sums;
#else
    let lane = thread % LANES;
    var owned: Owned;
#if SUBGROUPS
    // A team within a subgroup needs no barrier. At each step a lane gives half of its sums away,
    // so eight sums take 9 shuffles and not 40.
    if subgroup_size >= LANES {
        var kept = sums;
#for distance in [1 << bit for bit in range(LANES.bit_length() - 1)]
        let upper${distance} = (lane & ${distance}u) != 0u;
#for i in range(0, VALUES, 2 * distance)
#if i + distance < VALUES
#set low, high = "kept[%d]" % i, "kept[%d]" % (i + distance)
        ${low} = select(${low}, ${high}, upper${distance}) + subgroupShuffleXor(select(${high}, ${low}, upper${distance}), ${distance}u);
#else
        kept[${i}] += subgroupShuffleXor(kept[${i}], ${distance}u);
#endif
#endfor
#endfor
#for k in range(OWNED)
        owned[${k}] = kept[${k * LANES}];
#endfor
        return owned;
    }
#endif
    let first = thread / LANES * ${VALUES}u;
    workgroupBarrier();
#for i in range(VALUES)
    lane_sums[first + ${i}u][lane] = sums[${i}];
#endfor
    workgroupBarrier();
#for k in range(OWNED)
    if ${k * LANES}u + lane < ${VALUES}u {
#for other in range(LANES)
        owned[${k}] += lane_sums[first + ${k * LANES}u + lane][${other}];
#endfor
    }
#endfor
    return owned;
#endif
}
