// Q4_K: weight = d * scale * q - dmin * min, in blocks of 256. Planes: nibbles, 16-byte headers.
#takes W
#include "include/quantized_format.wgsl" W, BLOCK=8, OFFSET=True

fn ${W}_header(unit: u32) -> Header {
    let bytes = ${W}_quad(16u, unit / 8u);
    return Header(bytes, f16_pair(bytes.x));
}

fn ${W}_decode(header: Header, unit: u32) -> Unit {
    let nibbles = ${W}_quad(0u, unit);
    let scales = k_scales(header, unit);
    return Unit(low_nibbles(nibbles), high_nibbles(nibbles), scales.xx, scales.yy);
}
