"""The CPU kernels: C++ from csrc/ where it was built, and plain torch where it was not."""
