"""One home for each container, its reader and writer together. Nothing here guesses."""
