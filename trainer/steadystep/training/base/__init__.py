"""What all of the library builds on: the device, options, errors, and the private names of torch."""
