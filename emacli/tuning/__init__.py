"""The tune command."""
