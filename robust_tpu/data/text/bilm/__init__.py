"""Text that is split into words, with the vocabularies, character ids and options of bilm."""
