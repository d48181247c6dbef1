"""Jobs that follow the store and pass its news on. A failed or slow job harms nothing else."""
