"""Pure planning of time synchronisation."""
