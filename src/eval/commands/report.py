"""`evaluate.py report`."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from eval.commands.experiments.grid import Grid
from eval.output.plots import save_figure
from eval.output.report import formats
from eval.output.report.blocks import Picture
from eval.output.report.content import blocks
from eval.output.report.study import read_studies
from tam.support.errors import TamError
from tam.support.files import write_text


@dataclass(kw_only=True)
class Report:
    """One self-contained HTML page, and the same in Markdown: report DIR.

    Args:
        folders: Folders that experiments wrote, or that hold one result folder for each model.
        out: Folder for report.html. None: the first of `folders`.
        markdown: The Markdown file. None: report.md in `out`.
        figures: Folder for its pictures. None: `figures` beside it.
        planned: Experiments files that have not been run. The report gives only their commands.
    """

    folders: list[str] = field(default_factory=list)
    out: str | None = None
    markdown: str | None = None
    figures: str | None = None
    planned: list[str] = field(default_factory=list)

    positional = "folders"

    def main(self) -> None:
        if not self.folders:
            raise TamError("report needs a folder of results: report DIR.")
        studies = [study for folder in self.folders for study in read_studies(Path(folder))]
        content = list(blocks(studies, {path: Grid.read(path, False) for path in self.planned}))
        out = Path(self.out or self.folders[0])
        markdown = Path(self.markdown or out / "report.md")
        figures = Path(self.figures or markdown.parent / "figures")

        def link(picture: Picture) -> str:
            path = figures / f"{re.sub('[^a-z0-9]+', '_', picture.caption.lower()).strip('_')}.png"
            save_figure(picture.figure, path)
            return Path(os.path.relpath(path, markdown.parent)).as_posix()

        write_text(out / "report.html", formats.html(content))
        write_text(markdown, formats.markdown(content, link))
        print(f"Saved {out / 'report.html'} and {markdown}")
