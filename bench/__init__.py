"""Benchmarks: each checks, times, prints a table, and writes a CSV and a plot."""
