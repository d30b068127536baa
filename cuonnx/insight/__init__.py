"""Looking inside a call: what it launches, how long that takes, and where it goes wrong."""
