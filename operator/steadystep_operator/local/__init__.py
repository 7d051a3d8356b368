"""Runs a TrainingJob as processes of this machine."""
