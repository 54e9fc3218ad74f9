"""Triton kernels for CUDA tensors. Importing anything here needs PyTorch and Triton."""
