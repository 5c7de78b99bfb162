"""Runs programs on an NVIDIA GPU, through the driver's own API."""
