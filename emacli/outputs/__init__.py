"""What an output takes from a save besides the average: other networks, side files and master weights."""
