"""Facts about a machine, and the code that reads them."""
