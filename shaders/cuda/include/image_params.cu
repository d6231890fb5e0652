#for axis in range(len(WINDOW))
    ${"".join("u32 %s%d, " % (name, axis) for name in ("input", "output", "stride", "dilation", "padding"))}
#endfor
