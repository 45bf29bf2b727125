"""Claiming tasks, and running each from its claim to its release."""
