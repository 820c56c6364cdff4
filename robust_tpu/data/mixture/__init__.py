"""Weighted mixtures of text or record datasets."""
