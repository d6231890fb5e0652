"""Each module reads one protocol's request as a `Request`, and writes the pieces as its `Reply`."""
