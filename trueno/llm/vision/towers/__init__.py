"""One file for each kind of tower. `catalog.py` finds them."""
