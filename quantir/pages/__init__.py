"""What the graph page, the comparison report and the coverage page share."""
