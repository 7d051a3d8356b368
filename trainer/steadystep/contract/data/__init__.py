"""The orders that a script can choose. Stored runs depend on their results, which may never change."""
