// An operand of an epilogue. It repeats after `period` tokens, and has `width` values for each: one
// for each column, or one for all.
struct Term {
    const float* values;
    u32 period, width;

    __device__ float operator()(u32 token, u32 column) const { return values[token % period * width + min(column, width - 1)]; }
};

// For kernels: the expression that gathers an epilogue's arguments. Each expert has its own addend.
#set term_of = lambda T: "{%s + tile.expert * %s_width, 1, %s_width}" % (T, T, T) if EXPERTS and T.endswith("addend") else "{%s, %s_period, %s_width}" % (T, T, T)
#set epilogue_of = lambda W, EPILOGUE: "%s_Epilogue{%s}" % (W, ", ".join([W + "_out" if EPILOGUE.stores else "nullptr", W + "_first", W + "_stride", *(term_of(W + "_" + term) for term, _ in EPILOGUE.terms)]))
