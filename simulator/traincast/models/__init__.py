"""Transformers as lists of layers: from a name or a config.json to the operations that one rank runs."""
