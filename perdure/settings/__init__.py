"""Settings: what they are, where they are read from, and how a running process follows them."""
