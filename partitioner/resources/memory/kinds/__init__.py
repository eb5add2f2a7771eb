"""The kinds of setting that enforce and audit memory and huge pages."""
