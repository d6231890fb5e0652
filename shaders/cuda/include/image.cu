// An image (channels, axes...) as the right operand of a convolution. Each row is a pixel of the
// result, and each column is a channel and a place in a WINDOW. Places before the image wrap
// around, so one comparison finds the padding on both sides.
#set AXES = range(len(WINDOW) - 1, -1, -1)
struct Axis { u32 input, output, stride, dilation, padding; };

struct Operand {
    const float* values;
    Axis axes[${len(WINDOW)}];

    struct Row { u32 corners[${len(WINDOW)}]; };

    __device__ Row row(u32 pixel) const {
        Row row;
#for axis in AXES
#if TRANSPOSED
        row.corners[${axis}] = pixel % axes[${axis}].output + axes[${axis}].padding;
#else
        row.corners[${axis}] = pixel % axes[${axis}].output * axes[${axis}].stride - axes[${axis}].padding;
#endif
        pixel /= axes[${axis}].output;
#endfor
        return row;
    }

    __device__ float operator()(Row row, u32 column) const {
        bool inside = true;
        u32 at = 0, size = 1;
#for axis in AXES
        {
            const Axis axis = axes[${axis}];
            const u32 reach = column % ${WINDOW[axis]} * axis.dilation;
            column /= ${WINDOW[axis]};
#if TRANSPOSED
            // The image counts as spread out, with `stride` - 1 zeros between its pixels.
            const u32 spread = row.corners[${axis}] - reach, place = spread / axis.stride;
            inside &= place * axis.stride == spread;
#else
            const u32 place = row.corners[${axis}] + reach;
#endif
            inside &= place < axis.input;
            at += place * size;
            size *= axis.input;
        }
#endfor
        return inside ? values[at + column * size] : 0;
    }
};

#define OPERAND_AT(values) Operand{values, { \
#for axis in range(len(WINDOW))
    {input${axis}, output${axis}, stride${axis}, dilation${axis}, padding${axis}}, \
#endfor
}}
