"""From a plan to a program, for the CPU or a GPU."""
