    const int* __restrict__ starts, const int* __restrict__ positions, const int* __restrict__ slots, int2* fault,
    u32 sequences, u32 rows, u32 slot_count, u32 slot_check,
