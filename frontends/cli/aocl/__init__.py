"""The benchmark files of AMD's AOCL GEMM: reading them, and timing or checking their problems."""
