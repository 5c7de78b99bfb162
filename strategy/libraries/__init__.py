"""Outside libraries: how each is found and called, and its rows."""
