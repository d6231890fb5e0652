"""A machine with a GPU and little else, for a rehearsal of scripts/gpu-check.

    python -m tests.support.rehearsal [--wgpu] [--cases-per-file N] FOLDER

It is a virtual environment with only the packages that the script names. In each of its
processes, the simulator stands in for an NVIDIA card, and with --wgpu, Mesa's software adapter
poses as a GPU. Neither is fast, so the script gets more time and a sample of its tests.
"""
