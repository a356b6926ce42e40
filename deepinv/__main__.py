"""``python -m deepinv`` and ``torchrun -m deepinv``."""

from deepinv.cli.entry import main

if __name__ == "__main__":
    main()
