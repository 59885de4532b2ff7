"""Fitted models, the model file, and prediction output."""
