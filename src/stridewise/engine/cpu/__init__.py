"""Only a CPU needs these: oneDNN's and MKL's matmuls, and the settings of glibc's allocator."""
