"""The bundled trainer, written on the public API alone."""
