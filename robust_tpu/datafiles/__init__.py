"""Data files, as datasets, `prepare` and the checks all need them: finding, opening and recognizing them."""
