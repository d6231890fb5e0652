    ${W}_rows: u32,
    ${W}_plane: u32,
    ${W}_first: u32,
    ${W}_stride: u32,
#for term, _ in EPILOGUE.terms
    ${W}_${term}_period: u32,
    ${W}_${term}_width: u32,
#endfor
