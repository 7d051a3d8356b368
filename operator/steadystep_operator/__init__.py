"""The Steadystep operator and command line. Never imports torch."""
