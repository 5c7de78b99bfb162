"""A typed builder of LLVM IR, and all that differs between instruction sets."""
