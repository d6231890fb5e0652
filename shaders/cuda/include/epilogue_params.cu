    ${"float* __restrict__ %s_out, " % W * EPILOGUE.stores}u32 ${W}_first, u32 ${W}_stride,
#for term, _ in EPILOGUE.terms
    const float* __restrict__ ${W}_${term}, u32 ${W}_${term}_period, u32 ${W}_${term}_width,
#endfor
