"""What the command line adds to a job: checkpoints, the metrics file and wandb."""
