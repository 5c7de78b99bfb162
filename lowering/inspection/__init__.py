"""What `explain` and `profile` report."""
