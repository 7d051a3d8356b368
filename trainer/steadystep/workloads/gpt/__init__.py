"""The bundled trainer: a small byte-level GPT. Run it with `python -m steadystep.workloads.gpt`."""
