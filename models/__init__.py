"""Case studies. They use only the public API, and are not installed."""
