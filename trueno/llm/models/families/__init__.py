"""The architectures, a file each. docs/architectures.md says how to add one."""
