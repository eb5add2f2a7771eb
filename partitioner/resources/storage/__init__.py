"""Guest storage."""
