// What becomes of a product with the matrix W: out = function(product + addend, other terms...).
// Row 0 of W gives column `first` of `out`. A term repeats after `period` tokens, and has `width`
// values for each: one for each column, or one for all. With EXPERTS, each has its own addend.
#takes W, EPILOGUE
#for name, by_column in EPILOGUE.terms
#set TERM = f"{W}_{name}"
var<storage, read> ${TERM}: array<f32>;

fn ${TERM}_at(token: u32, row: u32) -> f32 {
    let owner = ${"expert" if EXPERTS and name == "addend" else "token"};
    let first = owner % params.${TERM}_period * params.${TERM}_width;
#if by_column
    return ${TERM}[first + min(params.${W}_first + row, params.${TERM}_width - 1u)];
#else
    return ${TERM}[first];
#endif
}
#endfor

fn ${W}_added(token: u32, row: u32, product: f32) -> f32 {
#if EPILOGUE.adds
    return product + ${W}_addend_at(token, row);
#else
    return product;
#endif
}

#if EPILOGUE.stores
var<storage, read_write> ${W}_out: array<f32>;
#if EPILOGUE.function
${EPILOGUE.function.source("wgsl", W + "_function")}
#endif

// `gate` is the value of the matrix before, if that stayed in a register.
fn ${W}_store(token: u32, row: u32, product: f32, gate: f32) {
    var value = ${W}_added(token, row, product);
#if EPILOGUE.function
#for name in EPILOGUE.function_terms
    let ${name} = ${W}_${name}_at(token, row);
#endfor
    value = ${W}_function(${", ".join(EPILOGUE.arguments)});
#endif
    ${W}_out[token * params.${W}_stride + params.${W}_first + row] = value;
}
#endif
