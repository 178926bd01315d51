"""Figures, text tables and the C header. These modules only present data that is already computed."""
