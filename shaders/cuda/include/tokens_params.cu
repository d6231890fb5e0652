    u32 tokens, u32 token_tiles,
#if EXPERTS
    const u32* __restrict__ plan, u32 choices, u32 first_expert, u32 experts,
#endif
