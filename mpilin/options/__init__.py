"""Option declarations that the command line and the estimators share."""
