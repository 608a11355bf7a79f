"""What trainers mean by what they save: which weights are raw, which are an EMA, and at what step."""
