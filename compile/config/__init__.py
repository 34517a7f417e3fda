"""Settings, and the text that they are read from."""
