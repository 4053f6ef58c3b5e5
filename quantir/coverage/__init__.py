"""What is supported: for every operator, and for one model."""
