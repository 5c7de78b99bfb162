"""The benchmark files of AMD's AOCL GEMM: reading them, making their problems, and timing or checking those."""
