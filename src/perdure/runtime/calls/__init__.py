"""Tool calls and model requests, with every guard that applies to them."""
