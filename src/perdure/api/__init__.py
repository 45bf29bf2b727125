"""The Python API: what users import, as a thin translation to the service."""
