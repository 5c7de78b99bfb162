"""The ways in: operators on graphs and arrays, and the command line."""
