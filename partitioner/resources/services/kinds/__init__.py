"""The kinds of setting that enforce and audit the host's services."""
