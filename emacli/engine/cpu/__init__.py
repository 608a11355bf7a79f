"""The CPU kernel: machine code that reads, checks and sums a whole slab without the GIL."""
