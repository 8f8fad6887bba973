"""`traincast serve`: a live page that shows what the commands compute."""
