#for axis in range(len(WINDOW))
#for name in ("input", "output", "stride", "dilation", "padding")
    ${name}${axis}: u32,
#endfor
#endfor
