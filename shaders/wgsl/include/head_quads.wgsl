// Declares the float buffer NAME of attention.wgsl, whose last slice may run past a head's end.
#takes NAME
#include "include/quads.wgsl" NAME, HEAD_DIM % 4 == 0

fn ${NAME}_quad(head: u32, column: u32) -> vec4<f32> {
    if HEAD_DIM == 8u * SLICE * LANES || column < HEAD_DIM {
        return load_${NAME}(head * HEAD_DIM + column, HEAD_DIM - column);
    }
    return vec4(0.0);
}
