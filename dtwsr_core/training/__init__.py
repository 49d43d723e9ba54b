"""Training. The nodes never import this package."""
