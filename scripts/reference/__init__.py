"""Writes docs/reference/ from the code: `python -m scripts.reference`. A test fails while a page is stale."""
