"""Comparison of script variants over many seeds: grid expansion, worker processes, results and statistics."""
