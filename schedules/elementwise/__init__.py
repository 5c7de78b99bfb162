"""Pointwise formulas."""
