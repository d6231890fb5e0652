// Any format of `trueno/quant/described.py`. Each field of its block is a plane.
#takes W, FORMAT
#from trueno.kernels.described import Decoder
#set decoder = Decoder(FORMAT, "wgsl", W)
#include "include/quantized_format.wgsl" W, HALVES=len(decoder.scales) == 2

${"".join(decoder.functions)}

fn ${W}_header(unit: u32) -> Header { return Header(); }

fn ${W}_decode(header: Header, unit: u32) -> Unit {
    let block = unit / ${decoder.block_groups}u;
    let group = unit % ${decoder.block_groups}u;
    let blocks = params.${W}_plane / ${decoder.block_groups}u;
#for fetch in decoder.fields + decoder.rows
#set item = f"blocks / 8u * {8 * fetch.before // fetch.item_bytes}u + block * {fetch.per_block}u + u32({fetch.index})"
    let ${fetch.name} = ${W}_${{2: "half", 4: "word", 8: "pair", 16: "quad"}[fetch.item_bytes]}(0u, ${item});
#endfor
    let low = bitcast<vec4<u32>>(vec4(${", ".join(decoder.words[:4])}));
    let high = bitcast<vec4<u32>>(vec4(${", ".join(decoder.words[4:])}));
    return Unit(low, high, vec2(${decoder.scales[0]}, ${decoder.scales[-1]}), vec2(0.0));
}
