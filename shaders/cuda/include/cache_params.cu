    ${"" if STORES else "const "}void* __restrict__ cache, const int* __restrict__ positions, const int* __restrict__ pages,
    int2* fault, u32 table_pages, u32 pool_pages, u32 position_check, u32 page_check,
