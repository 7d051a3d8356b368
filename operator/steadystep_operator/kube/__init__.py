"""Runs TrainingJobs as pods of a Kubernetes cluster."""
