"""TSN ports."""
