"""Time deepinv's steps on this machine. ``--help`` lists the options of benchmarks/steps.py."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "benchmarks"))
    from steps import main

    main()
