"""The output folder: what is written there, and by whom."""
