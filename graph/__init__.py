"""The IR that users build: values, graphs, and the definition of each op."""

from . import ops as ops  # importing them registers them
