"""Pure data and decisions: no I/O, clock or randomness."""
