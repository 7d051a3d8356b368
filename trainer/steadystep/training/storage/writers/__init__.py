"""The right to publish into an output folder, on a file system and in an object store."""
