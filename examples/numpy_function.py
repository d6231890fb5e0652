"""Heat spreads over a plate: plain NumPy, which `trueno.jit` runs as one submit."""

import numpy as np

import trueno


def spread(plate, steps):
    plate = plate.copy()
    for _ in range(steps):
        around = plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]
        plate[1:-1, 1:-1] += 0.2 * (around - 4 * plate[1:-1, 1:-1])
    return plate


plate = np.zeros((256, 256), np.float32)
plate[0] = 100
on_the_device = trueno.jit(spread)(plate, 50)
print(f"{on_the_device[3, 128]:.2f} degrees, where NumPy gives {spread(plate, 50)[3, 128]:.2f}")
