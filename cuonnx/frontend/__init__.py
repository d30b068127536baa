"""From a file to a Model, and from a Model and its feeds to segments."""
