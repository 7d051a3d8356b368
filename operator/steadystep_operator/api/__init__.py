"""TrainingJob as pydantic models, and the CRD generated from them."""
