"""Measured runs: the one reader of their tables, filling in the empty ones, and scoring that on published runs."""
