"""The mathematics of averaging profiles, in float64 and free of I/O."""
