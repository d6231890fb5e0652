    // Each kv head serves `sharing` heads of q. A launch covers the kv heads of one buffer.
    u32 kv_heads, u32 sharing, u32 first_kv_head, u32 launch_kv_heads,
