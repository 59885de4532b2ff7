"""The optimisation problem of a linear model: losses, penalties, objective and duality gap."""
