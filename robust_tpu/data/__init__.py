"""What the text and record datasets share: finding files, indexing them once, and feeding frameworks from a step."""
