"""`robust-tpu status`: reading how a job is doing from its model folder, and showing that."""
