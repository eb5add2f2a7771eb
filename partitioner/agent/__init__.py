"""The messages and wire protocol of the agent, and the client of its collector."""
