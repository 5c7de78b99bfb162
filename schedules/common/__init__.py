"""What templates of every kind use."""
