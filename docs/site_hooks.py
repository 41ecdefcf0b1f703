"""What `make docs` adds to MkDocs: pages for files outside docs/, and a check that the API reference is whole."""

import logging
import os
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
MODULES = ("tercet", "tercet.blocking", "tercet.testing", "tercet.actors", "tercet.supervision")
FENCE_OR_LINK = re.compile(r"^(`{3,}).*?^\1$|\]\((?!https?:)([^)#\s]+)", re.M | re.S)

log = logging.getLogger("mkdocs.hooks")


def on_files(files, config):
    """A link out of docs/ works in the repository as written. Here it leads to a copy of its target."""
    pending = [DOCS / page.src_uri for page in files.documentation_pages()]
    seen = set(pending)

    def relink(match, source):
        if not match[2]:
            return match[0]
        target = (source.parent / match[2]).resolve()
        if not target.exists():
            return match[0]  # MkDocs reports it.
        if (target / "README.md").exists():
            target /= "README.md"
        if target not in seen and not target.is_relative_to(DOCS):
            seen.add(target)
            pending.append(target)
        return f"]({os.path.relpath(address(target), address(source).parent)}"

    while pending:
        source = pending.pop()
        text = FENCE_OR_LINK.sub(lambda match, source=source: relink(match, source), markdown(source))
        if page := files.get_file_from_path(str(address(source))):
            page.content_string = text
        else:
            files.append(File.generated(config, str(address(source)), content=text))
    return files


def address(path):
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS)
    return Path("repository", f"{path.relative_to(ROOT)}{'' if path.suffix == '.md' else '.md'}")


def markdown(path):
    if path.suffix == ".md":
        return path.read_text()
    if path.is_dir():
        body = "\n".join(f"- [{each.name}]({path.name}/{each.name})" for each in sorted(path.glob("*.*")))
    else:
        body = f"`````{path.suffix[1:]}\n{path.read_text()}`````"
    return f"# {path.relative_to(ROOT)}\n\n{body}\n"


def on_post_build(config):
    """Names are exported lazily and through symbolic links, so one could go missing with no error."""
    html = "".join(page.read_text() for page in Path(config.site_dir).glob("api/*.html"))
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
            for path in (f"{module}.{name}{member}" for member in ("", *members)):
                if path not in shown:
                    log.warning("%s is missing from the API reference", path)
