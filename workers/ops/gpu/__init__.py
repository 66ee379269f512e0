"""The GPU's operations: Triton kernels, cuBLAS for matmuls, and CUDA graphs. Only this package imports Triton.

All of it also runs on CPU tensors under Triton's interpreter (`TRITON_INTERPRET=1`), which is how it is tested.

A launch may cover more tokens than the step has. Kernels that index by a token's id, row or position read the true
count from device memory and skip the rest. The others compute rubbish there, which stays in its own rows.
"""
