"""All the guessing: rules propose claims with evidence, one resolver decides, and a manifest comes out."""
