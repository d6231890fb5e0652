"""From Python that describes a routine to machine code for the processor, through LLVM."""
