"""A GPU, its driver, cuBLAS and cuDNN, simulated on the CPU from NVIDIA's manuals.

The product's own code and NVIDIA's real bindings run unchanged on top. Kernels run from their LLVM IR, so
this shows nothing about LLVM's PTX, about real drivers and libraries, or about speed.
"""
