"""Time synchronisation."""
