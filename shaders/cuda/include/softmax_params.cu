    // `result_size` leads from one result to the next. What follows a head is for attention_merge.cu.
    float scale, float soft_cap, u32 window, u32 splits, u32 result_size
