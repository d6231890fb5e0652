// The paged KV cache, of type CACHE, in octets of eight values: [kv head][page], and in a page
//   keys    [octet][slot]   threads that score adjacent keys read adjacent octets
//   values  [slot][octet]   threads that sum adjacent octets of one value do
//   steps   [block][slot]   q8_0 only: a word has the f16 steps of 32 values of a key and a value
// A LATENT cache has no values of its own: they are the last octets of the keys.
// A page has 16 slots. Row `sequence` of `pages` lists a sequence's pages.
// Each kv head serves `sharing` heads of q. A launch covers the kv heads of one buffer of the cache.
#takes STORES
#set QUANTIZED = CACHE == "q8_0"
alias Stored = ${dict(f32="mat2x4<f32>", f16="vec4<u32>", q8_0="array<u32, 2>")[CACHE]};
var<storage, ${"read_write" if STORES else "read"}> cache: array<Stored>;
var<storage, read> pages: array<i32>;
var<storage, read> positions: array<i32>;

const PAGE = 16u;
const STEPS_START = PAGE * ${"OCTETS" if LATENT else "(OCTETS + VALUE_OCTETS)"};
const PAGE_SIZE = STEPS_START + ${2 if QUANTIZED else 0}u * OCTETS;

// A row has a place of `place_size` values: its position, and perhaps the first and the last key of
// its span and then three angles. Where it has only the position, that stands for all of them.
fn place_column(row: u32, column: u32) -> u32 {
    return u32(positions[row * params.place_size + min(column, params.place_size - 1u)]);
}

// A row's position, or -1 for padding and for a position that is out of range.
fn position_of(row: u32) -> i32 {
    let position = positions[row * params.place_size];
    let valid = u32(position) < params.table_pages * PAGE;
    if !valid && position != -1 {
        report(params.position_check, position);
    }
    return select(-1, position, valid);
}

// Where a token is in the cache. If its page is out of range, it points into page 0 instead.
struct Slot { page: u32, slot: u32, valid: bool }

fn slot_of(sequence: u32, position: u32, kv_head: u32) -> Slot {
    let page = pages[sequence * params.table_pages + position / PAGE];
    let valid = u32(page) < params.pool_pages;
    if !valid {
        report(params.page_check, page);
    }
    let first = (kv_head - params.first_kv_head) * params.pool_pages;
    return Slot((first + select(0u, u32(page), valid)) * PAGE_SIZE, position % PAGE, valid);
}

fn key_index(at: Slot, octet: u32) -> u32 { return at.page + octet * PAGE + at.slot; }
fn value_index(at: Slot, octet: u32) -> u32 { return at.page + PAGE * OCTETS + at.slot * VALUE_OCTETS + octet; }

// Rounds to the nearest finite f16. A NaN stays one, which `clamp` does not promise.
fn to_f16_pair(pair: vec2<f32>) -> u32 {
    return pack2x16float(select(clamp(pair, vec2(-65504.0), vec2(65504.0)), pair, vec2(is_nan(pair.x), is_nan(pair.y))));
}

// Only q8_0 has a use for a block's step, or for its largest magnitude, `peak`.
#if QUANTIZED
fn steps_index(at: Slot, octet: u32) -> u32 { return at.page + STEPS_START + (octet / 4u * PAGE + at.slot) / 2u; }
fn steps_of(at: Slot, octet: u32) -> vec2<f32> { return unpack2x16float(cache[steps_index(at, octet)][at.slot % 2u]); }

fn from_cache(words: Stored, step: f32) -> Octet {
    return Octet(unpack4x8snorm(words[0]), unpack4x8snorm(words[1])) * (127.0 * step);
}

fn to_cache(octet: Octet, peak: f32) -> Stored {
    let scaled = octet * (1.0 / max(peak, 1e-30));
    return Stored(pack4x8snorm(scaled[0]), pack4x8snorm(scaled[1]));
}
#else
fn steps_of(at: Slot, octet: u32) -> vec2<f32> { return vec2(1.0); }
#endif
#if CACHE == "f16"

fn from_cache(words: Stored, step: f32) -> Octet {
    return Octet(
        vec4(unpack2x16float(words.x), unpack2x16float(words.y)),
        vec4(unpack2x16float(words.z), unpack2x16float(words.w)),
    );
}

fn to_cache(octet: Octet, peak: f32) -> Stored {
    return vec4(to_f16_pair(octet[0].xy), to_f16_pair(octet[0].zw), to_f16_pair(octet[1].xy), to_f16_pair(octet[1].zw));
}
#elif CACHE == "f32"
fn from_cache(octet: Stored, step: f32) -> Octet { return octet; }
fn to_cache(octet: Octet, peak: f32) -> Stored { return octet; }
#endif

fn cached_key(at: Slot, octet: u32) -> Octet { return from_cache(cache[key_index(at, octet)], steps_of(at, octet).x); }
#if LATENT
fn cached_value(at: Slot, octet: u32) -> Octet { return cached_key(at, octet + (OCTETS - VALUE_OCTETS)); }
#else
fn cached_value(at: Slot, octet: u32) -> Octet { return from_cache(cache[value_index(at, octet)], steps_of(at, octet).y); }
#endif
