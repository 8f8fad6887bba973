"""A job in the words of each framework: its files are read here, and written."""
