// Declares the float buffer NAME, to be read or WRITTEN four values (a quad) at a time. `left` is
// how many values remain in the row; those past it read as 0 and are not written.
// If ALIGNED, rows are whole quads and each access is one 16-byte instruction.
#takes NAME, ALIGNED, WRITTEN=False
#set ELEMENT = "vec4<f32>" if ALIGNED else "f32"
#if WRITTEN
var<storage, read_write> ${NAME}: array<${ELEMENT}>;

fn store_${NAME}(at: u32, left: u32, quad: vec4<f32>) {
#if ALIGNED
    ${NAME}[at / 4u] = quad;
#else
    #pragma unroll
    for (var i = 0u; i < 4u; i++) { if left > i { ${NAME}[at + i] = quad[i]; } }
#endif
}
#else
var<storage, read> ${NAME}: array<${ELEMENT}>;

fn load_${NAME}(at: u32, left: u32) -> vec4<f32> {
#if ALIGNED
    return ${NAME}[at / 4u];
#else
    var quad = vec4(${NAME}[at], 0.0, 0.0, 0.0);
    #pragma unroll
    for (var i = 1u; i < 4u; i++) { if left > i { quad[i] = ${NAME}[at + i]; } }
    return quad;
#endif
}
#endif
