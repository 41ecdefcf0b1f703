"""What `make docs` runs: Zensical, on a copy of the manual that also has the files outside docs/ that it links to."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import griffe

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
COPY, SITE = ROOT / "build" / "manual", ROOT / "build" / "site"
MODULES = ("tercet", "tercet.blocking", "tercet.testing", "tercet.actors", "tercet.supervision")
FENCE_OR_LINK = re.compile(r"^(`{3,}).*?^\1$|\]\((?!https?:)([^)#\s]+)", re.M | re.S)


def main() -> None:
    copy_pages()
    subprocess.run([sys.executable, "-m", "zensical", "build", "--clean", "--strict"], cwd=ROOT, check=True)
    if missing := list(missing_names()):
        sys.exit(f"The API reference lacks {', '.join(missing)}")


def copy_pages() -> None:
    """A link out of docs/ works in the repository as written. In the site it leads to a copy of its target."""
    shutil.rmtree(COPY, ignore_errors=True)
    shutil.copytree(DOCS, COPY, ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    pending = list(DOCS.rglob("*.md"))
    seen = set(pending)

    def relink(match: re.Match[str], source: Path) -> str:
        if not match[2]:
            return match[0]
        target = (source.parent / match[2]).resolve()
        if not target.exists():
            return match[0]  # Zensical reports it.
        if (target / "README.md").exists():
            target /= "README.md"
        if target not in seen and not target.is_relative_to(DOCS):
            seen.add(target)
            pending.append(target)
        return f"]({os.path.relpath(copy_of(target), copy_of(source).parent)}"

    while pending:
        source = pending.pop()
        page = copy_of(source)
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(FENCE_OR_LINK.sub(lambda match, source=source: relink(match, source), markdown(source)))


def copy_of(path: Path) -> Path:
    if path.is_relative_to(DOCS):
        return COPY / path.relative_to(DOCS)
    return COPY / "repository" / f"{path.relative_to(ROOT)}{'' if path.suffix == '.md' else '.md'}"


def markdown(path: Path) -> str:
    if path.suffix == ".md":
        return path.read_text()
    if path.is_dir():
        body = "\n".join(f"- [{each.name}]({path.name}/{each.name})" for each in sorted(path.glob("*.*")))
    else:
        body = f"`````{path.suffix[1:]}\n{path.read_text()}`````"
    return f"# {path.relative_to(ROOT)}\n\n{body}\n"


def missing_names() -> Iterator[str]:
    """Names are exported lazily and through symbolic links, so one could go missing with no error."""
    html = "".join(page.read_text() for page in SITE.glob("api/*.html"))
    shown = set(re.findall(r' id="([\w.]+)"', html))
    loader = griffe.GriffeLoader(search_paths=[ROOT / "src"])
    loader.load("tercet")
    checked = set()
    for module in MODULES:
        for name in loader.modules_collection[module].exports:
            found = loader.modules_collection[f"{module}.{name}"]
            if found.canonical_path in checked:
                continue  # What two modules export is shown once, or a link to it would have two targets.
            checked.add(found.canonical_path)
            members = [f".{each}" for each in found.all_members if each[0] != "_"] if found.is_class else []
            yield from (path for member in ("", *members) if (path := f"{module}.{name}{member}") not in shown)


if __name__ == "__main__":
    main()
