"""What only a CPU needs: oneDNN's and MKL's matmuls, and glibc's allocator."""
