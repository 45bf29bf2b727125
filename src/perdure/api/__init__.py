"""Wires the parts together into what users import."""
