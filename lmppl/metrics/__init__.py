"""Aggregate token scores into statistics, confidence intervals, rows, results and comparisons."""
