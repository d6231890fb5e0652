"""Pictures in messages: reading them, and the towers that turn them into rows of a prompt."""
