"""A hook for hatchling that gives the light install the main project's metadata, with fewer dependencies."""

import re
import tomllib
from pathlib import Path

from hatchling.metadata.plugin.interface import MetadataHookInterface


class LightMetadata(MetadataHookInterface):
    def update(self, metadata: dict) -> None:
        main = tomllib.loads((Path(self.root).parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        metadata.update({field: main[field] for field in metadata["dynamic"]})
        metadata["dependencies"] = [
            requirement
            for requirement in main["dependencies"]
            if re.split(r"[^\w-]", requirement)[0] not in self.config["leave-out"]
        ]
