"""One supervisor on each host, with nothing between them but the model folder."""
