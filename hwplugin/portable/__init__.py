"""What every backend without vLLM's CUDA and Triton kernels shares."""
