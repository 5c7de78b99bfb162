"""Rewrites of the graph, made once for each compile."""
