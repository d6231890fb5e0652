// Declares the float buffer NAME of attention.wgsl, whose last slice may run past a head's SIZE.
#takes NAME, SIZE
#include "include/quads.wgsl" NAME, SIZE % 4 == 0

fn ${NAME}_quad(head: u32, column: u32) -> vec4<f32> {
    if ${SIZE}u == 8u * SLICE * LANES || column < ${SIZE}u {
        return load_${NAME}(head * ${SIZE}u + column, ${SIZE}u - column);
    }
    return vec4(0.0);
}
