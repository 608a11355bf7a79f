"""Output formats. Each lays its files out before any tensor is computed, so that tensors can arrive in any order."""
