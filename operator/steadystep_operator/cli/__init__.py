"""The `steadystep` command."""
