"""The ops, a file for each family. `graph/op.py` says what a record holds."""
