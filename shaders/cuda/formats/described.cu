// Any format of `trueno/quant/described.py`. Each field of its block is a plane.
#takes FORMAT
#from trueno.kernels.described import Decoder
#set decoder = Decoder(FORMAT, "cuda", FORMAT)
#set ITEMS = {2: "unsigned short", 4: "u32", 8: "uint2", 16: "uint4"}

${"".join(decoder.functions)}

struct ${FORMAT.upper()} : Quantized<${FORMAT.upper()}> {
    static constexpr bool HALVES = ${len(decoder.scales)} == 2;
    static constexpr u32 BLOCK_GROUPS = ${decoder.block_groups};

    struct Packed {
#for fetch in decoder.fields
        ${ITEMS[max(4, fetch.item_bytes)]} ${fetch.name};
#endfor
#if decoder.rows
        const u32* codebook;
#endif
    };

    template <class Planes>
    __device__ static Packed load(Planes w, int unit) {
        const int block = u32(unit) / BLOCK_GROUPS, group = u32(unit) % BLOCK_GROUPS;
        const size_t blocks = w.groups / BLOCK_GROUPS;
        Packed p;
#for fetch in decoder.fields
#set plane = f"reinterpret_cast<const {ITEMS[fetch.item_bytes]}*>(w.data + blocks * {fetch.before})"
        p.${fetch.name} = w.reader.item(${plane} + (block * ${fetch.per_block} + ${fetch.index}));
#endfor
#if decoder.rows
        p.codebook = reinterpret_cast<const u32*>(w.data + blocks * ${decoder.block_bytes});
#endif
        return p;
    }

    __device__ static Unit decode(const Packed& p, u32 unit) {
        const int group = unit % BLOCK_GROUPS;
#for fetch in decoder.fields
        const auto ${fetch.name} = p.${fetch.name};
#endfor
#for fetch in decoder.rows
        const u32 ${fetch.name} = __ldg(p.codebook + ${fetch.index});
#endfor
        return {make_uint4(${", ".join(decoder.words[:4])}), make_uint4(${", ".join(decoder.words[4:])}),
                {${decoder.scales[0]}, ${decoder.scales[-1]}}};
    }
};
