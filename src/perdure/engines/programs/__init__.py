"""Engines that drive another program, which calls its model and runs its tools itself."""
