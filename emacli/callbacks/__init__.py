"""A `Recorder` for each trainer. Each module imports its trainer, so none is imported from here."""
