"""The GPU kernel: one Triton launch per block."""
