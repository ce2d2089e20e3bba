"""MkDocs hooks that bring the files outside docs/ into the site, so their links work there too."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PAGES = {"index.md": "README.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}
DOWNLOADS = [ROOT / "ascendjax/reference.py", *ROOT.glob("notebooks/*.ipynb")]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the pages and downloads at the top of the site."""
    for name, source in PAGES.items():
        text = (ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, name, content=text))
    for path in DOWNLOADS:
        name = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Removes `../` from links to the files that `on_files` added to the site."""
    return re.sub(r"\.\./(notebooks/|ascendjax/|CONTRIBUTING)", r"\1", markdown)
