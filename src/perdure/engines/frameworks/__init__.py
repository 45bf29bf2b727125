"""Engines that wrap an agent written for another framework."""
