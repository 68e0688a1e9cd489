"""The groups of the sparse parameters, whose gradients have only the rows that a batch used."""
