"""Bytes in and out: range reads from files, URLs and compressed streams, and staged writes."""
