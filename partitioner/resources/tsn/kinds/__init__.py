"""The kinds of setting that enforce and audit TSN ports."""
