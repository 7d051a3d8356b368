"""The command line, as people with the built-in roles use it."""
