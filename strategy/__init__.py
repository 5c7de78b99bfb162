"""The table of implementations, the choice among them, and its explanation."""
