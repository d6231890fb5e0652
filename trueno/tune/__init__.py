"""`trueno tune`: the search for a device's best tiles."""
