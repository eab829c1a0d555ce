"""What a backend is given: operands, the corpus of hard inputs, sweeps, and users' files."""
