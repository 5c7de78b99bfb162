"""What every layer shares: errors, dtypes, sizes and targets."""
