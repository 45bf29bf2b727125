"""Operating-system plumbing: the supervisor that tools and coding agents run under, and atomic files."""
