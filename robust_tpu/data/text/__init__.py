"""Text for language models: a format-neutral core, with words in `bilm` and subwords in `subwords`."""
