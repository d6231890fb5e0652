    rows: u32,
    sequences: u32,
    start_check: u32,
