"""A job as the files that launch it, for each framework."""
