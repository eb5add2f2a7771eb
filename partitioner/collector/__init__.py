"""The per-VM service that reads a guest's channel without privileges."""
