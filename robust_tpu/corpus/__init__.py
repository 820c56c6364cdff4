"""Text for language models: a format-neutral core, with words in `bilm` and subwords in `subwords`."""

from ..data import files as files  # The first release had this module here.
