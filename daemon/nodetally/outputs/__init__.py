"""Pure functions from a node to what each consumer reads."""
