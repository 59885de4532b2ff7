"""Output of the `report` command: text tables, an HTML page with plots, and coefficients as CSV."""
