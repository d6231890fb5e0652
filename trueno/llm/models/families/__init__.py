"""The architectures, a file each. `catalog` lists them."""
