"""What differs between the resize strategies."""
