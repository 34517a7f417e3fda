"""The race between servers, random-weight models, and a client for the real server."""
