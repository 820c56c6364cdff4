"""The pod protocol on a virtual clock, with made-up trainers, launchers and storage."""
