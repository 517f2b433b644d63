"""Our additions to the paper: reconstruction and its prior, a classifier phase, and features."""
