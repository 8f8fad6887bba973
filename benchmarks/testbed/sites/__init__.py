"""Real runs on hosts of two speeds and across two sites, beside their predictions."""
