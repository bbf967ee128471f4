"""What CUDA graphs are to a GPU: record a forward pass's operations once, replay them in C++."""
