"""`trueno.jit`: runs a NumPy function once on stand-ins, and from then on replays its graph."""
