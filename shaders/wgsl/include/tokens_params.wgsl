    tokens: u32,
#if EXPERTS
    choices: u32,
    first_expert: u32,
    experts: u32,
#endif
