// The epilogue for four adjacent rows of several tokens at once. Each term is loaded for all of them
// before any is used, and loads and stores take 16 bytes.
#include "include/term.cu"
#include "include/epilogue.cu" "w", EPILOGUE

struct Quad {
    float4 sums;
    u32 token;
    // One that does not still has a token whose terms can be read.
    bool exists;
};

template <int COUNT>
__device__ __forceinline__ void load_term(Term term, const Quad (&quads)[COUNT], u32 column, float4 (&values)[COUNT]) {
    if (term.width == 1) {
        #pragma unroll
        for (int i = 0; i < COUNT; i++) values[i] = splat(*term.of_token(quads[i].token));
    } else {
        #pragma unroll
        for (int i = 0; i < COUNT; i++) values[i] = *reinterpret_cast<const float4*>(term.of_token(quads[i].token) + column);
    }
}

template <int COUNT>
__device__ __forceinline__ void finish_aligned_quads(w_Epilogue output, const Quad (&quads)[COUNT], u32 row) {
    const u32 column = output.first + row;
#for name, _ in EPILOGUE.terms
    float4 ${name}[COUNT];
    load_term(output.${name}, quads, column, ${name});
#endfor
    #pragma unroll
    for (int i = 0; i < COUNT; i++) {
        float results[4];
        #pragma unroll
        for (int r = 0; r < 4; r++) {
            w_Epilogue::Terms terms;
#for name, _ in EPILOGUE.terms
            terms.${name} = element(${name}[i], r);
#endfor
            results[r] = output.result(element(quads[i].sums, r), terms);
        }
        float4* target = reinterpret_cast<float4*>(output.out + quads[i].token * output.stride + column);
        if (quads[i].exists) *target = {results[0], results[1], results[2], results[3]};
    }
}

// `row` is the first of the four, in a matrix of `rows`.
template <int COUNT>
__device__ __forceinline__ void finish_quads(w_Epilogue output, const Quad (&quads)[COUNT], u32 row, u32 rows) {
    if (row + 4 <= rows && output.first % 4 == 0 && output.stride % 4 == 0) return finish_aligned_quads(output, quads, row);
    #pragma unroll 1
    for (u32 r = 0; r < 4 && row + r < rows; r++) {
        #pragma unroll
        for (int i = 0; i < COUNT; i++) {
            if (quads[i].exists) output.finish(quads[i].token, row + r, element(quads[i].sums, r));
        }
    }
}
