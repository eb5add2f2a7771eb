"""The kinds of setting that enforce and audit time synchronisation."""
