"""Products with few rows or columns, where all that counts is to read the large operand once, in order."""

from ...codegen.kernel import Launch
from ...core.cpus import CPU
from ..common.problem import Product
from . import blocking, dots


def rejects(product: Product, cpu: CPU) -> str | None:
    product = product.arranged()
    if dots.arranged(product, cpu) or blocking.streams(product, cpu):
        return None
    if min(product.m, product.n) > dots.MAX_ROWS:
        return f"m = {product.m} and n = {product.n} are both above its limit of {dots.MAX_ROWS}"
    return f"with k = {product.k} and this layout, tiles are faster"


def launch(product: Product, cpu: CPU, threads: int) -> Launch:
    product = product.arranged()
    if way := dots.arranged(product, cpu):
        return dots.launch(way, cpu, threads)
    return blocking.streamed(product, cpu, threads)
