"""The ways in which people get these figures today. No peer imports lmppl, so that its command is timed alone."""
