"""From a graph and the sizes of one call to a list of jobs, each with its implementation."""
