"""The kinds of setting that enforce and audit guest storage."""
