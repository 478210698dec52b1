"""Who holds which GPU under Slurm: one relay asks the controller, and the meters ask the relay."""
