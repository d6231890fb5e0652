// What becomes of a product with the matrix W: out = function(product + addend, other terms...).
// Row 0 of W gives column `first` of `out`. A term repeats after `period` tokens, and has `width`
// values for each: one for each column, or one for all. With EXPERTS, each has its own addend.
#for term, by_column in EPILOGUE.terms
var<storage, read> ${W}_${term}: array<f32>;

fn ${W}_${term}_at(token: u32, row: u32) -> f32 {
#set owner = "expert" if EXPERTS and term == "addend" else "token"
    let first = ${owner} % params.${W}_${term}_period * params.${W}_${term}_width;
    return ${W}_${term}[first${" + min(params.%s_first + row, params.%s_%s_width - 1u)" % (W, W, term) if by_column else ""}];
}
#endfor

fn ${W}_added(token: u32, row: u32, product: f32) -> f32 {
    return product${" + %s_addend_at(token, row)" % W if EPILOGUE.adds else ""};
}

#if EPILOGUE.stores
var<storage, read_write> ${W}_out: array<f32>;
#if EPILOGUE.function
${EPILOGUE.function.source("wgsl", W + "_function")}
#endif

// A `gate` is the value of the matrix before, which stayed in a register.
fn ${W}_store(token: u32, row: u32, product: f32${", gate: f32" * EPILOGUE.gated}) {
    var value = ${W}_added(token, row, product);
#if EPILOGUE.function
    value = ${W}_function(value${", gate" * EPILOGUE.gated}${"".join(", %s_%s_at(token, row)" % (W, term) for term in EPILOGUE.arguments)});
#endif
    ${W}_out[token * params.${W}_stride + params.${W}_first + row] = value;
}
#endif
