"""What the command line adds to a job: the run folder, checkpoints and wandb."""
