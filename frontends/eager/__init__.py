"""The operators, and how a call on arrays runs at once."""
