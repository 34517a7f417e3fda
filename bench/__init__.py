"""Measuring, random-weight models, a client for the real server, and the command line."""
