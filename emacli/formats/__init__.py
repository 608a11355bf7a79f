"""Readers. Each turns one kind of container into a `Checkpoint` without reading tensor data."""
