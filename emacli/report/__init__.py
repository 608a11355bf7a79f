"""What a command returns: the schema, the findings drawn from the statistics, and the HTML page."""
