"""Model selection: folds, penalty grids and the selection criterion."""
