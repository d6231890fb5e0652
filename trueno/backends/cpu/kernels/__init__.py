"""The CPU's kernels. Each is a function that writes a `Routine`, beside the `Part` that uses it."""
