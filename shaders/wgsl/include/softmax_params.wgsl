    scale: f32,
    soft_cap: f32,
    window: u32,
    splits: u32,
    // From one result to the next. What a result has after its head is for attention_merge.wgsl.
    result_size: u32,
