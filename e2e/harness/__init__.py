"""Builds the images, starts a cluster and installs the chart."""
