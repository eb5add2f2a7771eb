"""The kinds of setting that enforce and audit CPU frequencies and idle states."""
