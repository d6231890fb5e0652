    // Where value `index` of a shape of RANK axes lies in the tensor NAME.
#takes NAME
    const auto ${NAME}_offset = [=](u32 index) {
        u32 offset = 0;
#for axis in reversed(range(1, RANK))
        offset += index % size${axis} * ${NAME}_stride${axis};
        index /= size${axis};
#endfor
        return offset + index * ${NAME}_stride0;
    };
