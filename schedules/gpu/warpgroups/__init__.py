"""The persistent product in its form for Hopper, with tensor maps and `wgmma`.

One warpgroup copies slabs of A and B into a ring of stages. Two others multiply them and store the results.
"""

from .launching import launch, takes

__all__ = ["launch", "takes"]
