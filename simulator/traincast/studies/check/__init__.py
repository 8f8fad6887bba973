"""`traincast check`: whether a logged run is healthy, why it may not be, and what to change."""
