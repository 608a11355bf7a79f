"""Carries out a plan: reads chunks of the inputs, sums them on a kernel, and writes the outputs."""
