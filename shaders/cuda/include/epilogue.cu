// What becomes of a product with the matrix W: out = function(product + addend, other terms...).
// Row 0 of W gives column `first` of `out`.
#takes W, EPILOGUE
#if EPILOGUE.stores
#buffer float* ${W}_out
#else
constexpr float* ${W}_out = nullptr;
#endif
#for name, _ in EPILOGUE.terms
#buffer const float* ${W}_${name}
#endfor
#if EPILOGUE.function
${EPILOGUE.function.source("cuda", W + "_function")}
#endif

struct ${W}_Epilogue {
    float* out;
    u32 first, stride;
#for name, _ in EPILOGUE.terms
    Term ${name};
#endfor

    // The terms of one result. They can be loaded before the product, which then hides their latency.
    struct Terms {
#for name, _ in EPILOGUE.terms
        float ${name};
#endfor
    };

    __device__ Terms terms(u32 token, u32 row) const {
        return {
#for name, by_column in EPILOGUE.terms
            ${name}(token, ${"first + row" if by_column else "0"}),
#endfor
        };
    }

    __device__ static float added(float product, Terms terms) { return ${"product + terms.addend" if EPILOGUE.adds else "product"}; }

    // `gate` is the value of the matrix before, if that stayed in a register.
    __device__ static float result(float product, Terms terms, float gate = 0) {
        float value = added(product, terms);
#if EPILOGUE.function
#for name in EPILOGUE.function_terms
        const float ${name} = terms.${name};
#endfor
        value = ${W}_function(${", ".join(EPILOGUE.arguments)});
#endif
        return value;
    }

    __device__ void store(u32 token, u32 row, float product, Terms terms, float gate = 0) const {
        out[token * stride + first + row] = result(product, terms, gate);
    }

    __device__ void finish(u32 token, u32 row, float product) const { store(token, row, product, terms(token, row)); }
};

// Each expert has its own addend.
#define EPILOGUE_OF_${W} ${W}_Epilogue{${W}_out, ${W}_first, ${W}_stride, \
#for name, _ in EPILOGUE.terms
#set TERM = f"{W}_{name}"
#if EXPERTS and name == "addend"
    {${TERM} + tile.expert * ${TERM}_width, 1, ${TERM}_width}, \
#else
    {${TERM}, ${TERM}_period, ${TERM}_width}, \
#endif
#endfor
}
