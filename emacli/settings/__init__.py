"""The options, and the typed records that they are parsed into."""
