"""Loads machine code, checks arguments and runs steps on a pool of threads."""
