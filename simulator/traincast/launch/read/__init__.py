"""Frameworks' scripts and configurations, as a model and settings. Nothing in them is ever run."""
