"""All the guessing: rules propose claims with evidence, one explanation decides, and a manifest comes out."""
