"""Model fitting: the planner, and one driver for cross-validation, model selection and checkpoints."""
