"""What all commands share: errors, checks of arguments, and safe text."""
