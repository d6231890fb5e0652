// Where value `index` of a shape of RANK axes lies in the tensor NAME.
#takes NAME
fn ${NAME}_offset(index: u32) -> u32 {
    var rest = index;
    var offset = 0u;
#for axis in reversed(range(1, RANK))
    offset += rest % params.size${axis} * params.${NAME}_stride${axis};
    rest /= params.size${axis};
#endfor
    return offset + rest * params.${NAME}_stride0;
}
