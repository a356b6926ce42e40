"""The command line: config, run folder, checkpoints and wandb, around the functions of ``api``."""
