"""Kernel templates for a GPU. Each has a `launch(problem, gpu)`."""
