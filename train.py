"""Run as ``python train.py`` or ``torchrun --nproc_per_node=8 train.py``, with Hydra overrides."""

from deepinv.cli.entry import main

if __name__ == "__main__":
    main()
