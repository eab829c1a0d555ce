"""Times one case on all backends, in short balanced rounds."""
