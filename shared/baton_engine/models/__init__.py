"""The served architectures. Each is plain PyTorch over `baton_kernels` ops."""
