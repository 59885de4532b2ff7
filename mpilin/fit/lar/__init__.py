"""The fitter for least squares by least angle regression and its variants."""
