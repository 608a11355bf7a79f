"""From paths and options to a manifest: read the saves, recognise the series, and select. Start at `opening.py`."""
