"""Setting kinds, the journal, and the apply, audit and undo loops."""
