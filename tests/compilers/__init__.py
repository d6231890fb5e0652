"""The shader compilers that users have, run with no GPU: see docs/internals/compilers.md.

python -m tests.compilers --help
"""
