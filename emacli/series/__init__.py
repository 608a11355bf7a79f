"""From paths to an ordered series of inputs: discover, describe, clock, drop repeats, select."""
