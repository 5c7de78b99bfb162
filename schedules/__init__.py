"""Kernel templates, and the rules for the numbers that shape them."""
