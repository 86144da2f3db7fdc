"""Going back to good weights: when to look, what to go back to, and the verdict."""
