"""`trueno check`: every kernel of a device, against NumPy."""
