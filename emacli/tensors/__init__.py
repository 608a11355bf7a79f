"""Records of where tensors lie, and reading their values."""
