"""The use cases. Each takes the node and the caller, checks input and authority, and gives a typed result.

Python, the command line and HTTP only translate to and from these functions.
"""
