"""Products, all built round one register tile."""
