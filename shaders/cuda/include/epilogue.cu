// What becomes of a product with the matrix W: out = function(product + addend, other terms...).
// Row 0 of W gives column `first` of `out`.
#if EPILOGUE.function
${EPILOGUE.function.source("cuda", W + "_function")}
#endif

struct ${W}_Epilogue {
    float* out;
    u32 first, stride;
#for term, _ in EPILOGUE.terms
    Term ${term};
#endfor

    // The terms of one result. They can be loaded before the product, which then hides their latency.
    struct Terms { ${"".join("float %s; " % term for term, _ in EPILOGUE.terms)}};

    __device__ Terms terms(u32 token, u32 row) const {
        return {${", ".join("%s(token, %s)" % (term, "first + row" if by_column else "0") for term, by_column in EPILOGUE.terms)}};
    }

    __device__ static float added(float product, Terms terms) { return product${" + terms.addend" * EPILOGUE.adds}; }

    // A `gate` is the value of the matrix before, which stayed in a register.
    __device__ void store(u32 token, u32 row, float product, Terms terms, float gate = 0) const {
        float value = added(product, terms);
#if EPILOGUE.function
        value = ${W}_function(value${", gate" * EPILOGUE.gated}${"".join(", terms." + term for term in EPILOGUE.arguments)});
#endif
        out[token * stride + first + row] = value;
    }

    __device__ void finish(u32 token, u32 row, float product) const { store(token, row, product, terms(token, row)); }
};
