"""The shader compilers that users have, run with no GPU. docs/compilers.md says which and how.

python -m tests.compilers --help
"""
