"""Network ports, their qdiscs and their clocks."""
