"""Cache and memory bandwidth allocation."""
