"""The command line's entry point. It takes over signals and output before any slow import."""

import sys

from deepinv.app.signals import signals
from deepinv.app.streams import outliving_the_reader


def main() -> None:
    with outliving_the_reader(), signals.handled():
        with signals.exiting():
            from deepinv.app.hydra_main import launch
        status = launch()
    if status:
        sys.exit(status)
