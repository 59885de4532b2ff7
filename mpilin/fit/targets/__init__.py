"""Fits of many targets on one X."""
