// Several sequences in one step. Sequence s has the rows from starts[s] up to starts[s + 1], and
// one more, numbered `sequences`, has the padding that is left.
var<storage, read> starts: array<i32>;

fn start_of(sequence: u32) -> u32 {
    let start = u32(starts[min(sequence, params.sequences)]);
    return select(min(start, params.rows), params.rows, sequence > params.sequences);
}

// `first` counts items from the sequence's start. It is past their end in a spare tile.
struct Tile { sequence: u32, first_row: u32, rows: u32, first: u32 }

// Each sequence has `per_row` items a row, and is cut into tiles of `size` items. Its first tile
// has the number start * per_row / size + sequence, which leaves room for every remainder.
fn tile_at(number: u32, per_row: u32, size: u32) -> Tile {
    var sequence = 0u;
    for (var step = 1u << firstLeadingBit(params.sequences); step > 0u; step /= 2u) {
        let later = sequence + step;
        if later <= params.sequences && start_of(later) * per_row / size + later <= number {
            sequence = later;
        }
    }
    let start = select(start_of(sequence), 0u, sequence == 0u);
    let rows = max(start_of(sequence + 1u), start) - start;
    return Tile(sequence, start, rows, (number - start * per_row / size - sequence) * size);
}

// There are more tiles than sequences, so each tile checks one start.
fn check_start(number: u32) {
    if number <= params.sequences {
        let start = u32(starts[number]);
        let most = select(params.rows, 0u, number == 0u);
        if start > most || start < start_of(max(number, 1u) - 1u) {
            report(params.start_check, starts[number]);
        }
    }
}
