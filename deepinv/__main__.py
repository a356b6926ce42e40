"""``python -m deepinv`` and ``torchrun -m deepinv``."""

from deepinv.app.cli import main

if __name__ == "__main__":
    main()
