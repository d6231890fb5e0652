// A (columns, rows) matrix as the right operand of a product, with the interface of image.cu.
struct Operand {
    const float* values;
    u32 rows;

    using Row = u32;
    __device__ Row row(u32 number) const { return number; }
    __device__ float operator()(Row row, u32 column) const { return values[column * rows + row]; }
};

#define OPERAND_AT(values) Operand{values, w_rows}
