"""The division of many models among ranks and threads."""
