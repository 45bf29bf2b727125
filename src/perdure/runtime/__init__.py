"""The runtime: records what an engine decides, carries it out, and decides how a task ends."""
