"""The watch command."""
