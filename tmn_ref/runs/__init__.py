"""A training run: its options, directory, metrics and plots."""
