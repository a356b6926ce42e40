"""Save a wandb workspace for a project's runs. It needs a login, and deepinv-stats[dashboard].

python scripts/dashboard.py ENTITY [PROJECT]
"""

import argparse
from typing import Any

from wandb_workspaces.reports.v2 import BarPlot, LinePlot, MediaBrowser
from wandb_workspaces.workspaces import Section, Workspace


def _lines(title: str, pattern: str, **options: Any) -> LinePlot:
    return LinePlot(title=title, metric_regex=pattern, **options)


def workspace(entity: str, project: str) -> Workspace:
    controls = [f"controls/{name}" for name in ("synthetic", "noise", "real")]
    sections: dict[str, list[Any]] = {
        "Loss": [LinePlot(title="Loss", y=["loss"]), _lines("Terms", "^loss/")],
        "Statistics": [
            _lines("Gap per layer", "^gap/", log_y=True),
            _lines("Spread across replicas", r"^replica/\d+/statistics$"),
            MediaBrowser(media_keys=["layer_gaps"]),
        ],
        "Images": [MediaBrowser(media_keys=["images"])],
        "Accuracy": [
            LinePlot(title="Accuracy", y=["accuracy"]),
            BarPlot(title="Against controls", metrics=[*controls]),
        ],
        "Throughput": [
            LinePlot(title=f"{unit.title()} per second", y=[f"throughput/{unit}_per_second"])
            for unit in ("images", "steps")
        ],
        "Ranks": [
            _lines("Images per second", r"^throughput/rank_\d+/images_per_second$"),
            _lines("Memory in GB", r"^throughput/rank_\d+/memory_gb$"),
        ],
    }
    parts = [Section(name=name, panels=panels, is_open=True) for name, panels in sections.items()]
    return Workspace(entity=entity, project=project, name="deepinv", sections=parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entity")
    parser.add_argument("project", nargs="?", default="deepinv")
    options = parser.parse_args()
    print(workspace(options.entity, options.project).save().url)


if __name__ == "__main__":
    main()
