"""The IR that users build: values, ops and their type rules."""
