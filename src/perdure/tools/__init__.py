"""Tools: how they are declared, checked, run and stopped."""
