// An image (channels, axes...) as the right operand of a convolution. Each row is a pixel of the
// result, and each column is a channel and a place in a WINDOW. Places before the image wrap
// around, so one comparison finds the padding on both sides.
#set AXES = range(len(WINDOW) - 1, -1, -1)
#for axis in AXES
var<private> corners${axis}: vec4<u32>;
#endfor

fn choose_rows(rows: vec4<u32>) {
    var rest = rows;
#for axis in AXES
#if TRANSPOSED
    corners${axis} = rest % params.output${axis} + params.padding${axis};
#else
    corners${axis} = rest % params.output${axis} * params.stride${axis} - params.padding${axis};
#endif
    rest /= params.output${axis};
#endfor
}

fn across_rows(start: u32, column: u32) -> vec4<f32> {
    var rest = column;
    var inside = vec4(true);
    var at = vec4(start);
    var size = 1u;
#for axis in AXES
    let reach${axis} = rest % ${WINDOW[axis]}u * params.dilation${axis};
    rest /= ${WINDOW[axis]}u;
#if TRANSPOSED
    // The image counts as spread out, with `stride` - 1 zeros between its pixels.
    let places${axis} = (corners${axis} - reach${axis}) / params.stride${axis};
    inside &= places${axis} * params.stride${axis} == corners${axis} - reach${axis};
#else
    let places${axis} = corners${axis} + reach${axis};
#endif
    inside &= places${axis} < vec4(params.input${axis});
    at += places${axis} * size;
    size *= params.input${axis};
#endfor
    at = select(vec4(0u), at + rest * size, inside);
    return select(vec4(0.0), vec4(w[at.x], w[at.y], w[at.z], w[at.w]), inside);
}
