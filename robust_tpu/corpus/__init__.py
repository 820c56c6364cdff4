"""A bounded, resumable replacement for the datasets of bilm."""
