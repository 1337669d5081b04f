"""Reading graphs, and writing their vectors."""
