"""The right answers, and how results are graded against them. It shares no code with a backend."""
