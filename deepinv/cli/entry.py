"""The command line's entry point. It takes over signals and output before any slow import."""

import sys

from deepinv.cli.shutdown import status_for_launcher
from deepinv.cli.streams import outliving_the_reader
from deepinv.runs.signals import signals


def main() -> None:
    with outliving_the_reader(), signals.handled():
        with signals.exiting():
            from deepinv.cli.hydra_main import launch
        status = status_for_launcher(launch())
    if status:
        sys.exit(status)
