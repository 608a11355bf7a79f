"""torch.save files and plain pickles."""
