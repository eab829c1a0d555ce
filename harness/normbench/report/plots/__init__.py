"""The page's plots."""
