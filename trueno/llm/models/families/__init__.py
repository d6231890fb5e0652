"""The architectures, a file each. docs/reference/architectures.md says how to add one."""
