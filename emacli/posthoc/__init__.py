"""The schedule of an EMA that a trainer stored: as recorded or as measured. Start at `stored.py`."""
