"""From a graph to a program that the runtime can run."""
