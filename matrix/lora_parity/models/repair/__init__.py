"""This package rewrites an adapter so that more engines apply it, or merges it into its model."""
