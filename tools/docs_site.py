"""MkDocs hooks that add the README and the examples to the site, since both live outside docs/."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parent.parent


def on_files(files, config):
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))
    for path in filter(Path.is_file, (ROOT / "examples").iterdir()):
        files.append(File.generated(config, f"examples/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **_):
    """Links are written for the checkout's layout, in which docs/ and examples/ are siblings."""
    return markdown.replace("](docs/", "](").replace("](../docs/", "](../").replace("](../examples/", "](examples/")
