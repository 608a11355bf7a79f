"""`Recorder`: snapshots during training, from which any average can be made afterwards."""
