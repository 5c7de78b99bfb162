"""Kernels that follow indices."""
