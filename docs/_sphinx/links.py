"""Lets the pages stay plain reStructuredText, which also reads well in a checkout.

A link to ``page.rst#section`` leads to the built page, and one to any other file of the project
offers that file. A dead one is a warning. A literal that names something public leads to its entry.
"""

import re
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util import logging

logger = logging.getLogger(__name__)
# What the pages call an instance of each class.
INSTANCES = {"pool": "Pool", "future": "Future", "server": "Server", "conn": "Connection"}
NAME = re.compile(r"(?:await )?(?:fastpool\.)?(\w+)(?:\.(\w+))?(\(.*\))?", re.DOTALL)


def relative_links(tree: nodes.document) -> list[nodes.reference]:
    links = tree.findall(nodes.reference)
    return [link for link in links if re.match(r"(?!\w+:|#).", link.get("refuri", ""))]


def offer_files(app: Sphinx, tree: nodes.document) -> None:
    for link in relative_links(tree):
        target = link["refuri"]
        if target.partition("#")[0].endswith(".rst"):
            link["page"] = target
        elif Path(app.srcdir, target).is_dir():
            link.replace_self(nodes.literal(text=link.astext()))
        else:
            link.replace_self(addnodes.download_reference("", "", *link.children, reftarget=target))


def link_pages(app: Sphinx, tree: nodes.document, here: str) -> None:
    for link in tree.findall(nodes.reference):
        if "page" not in link:
            continue
        file, _, section = link["page"].partition("#")
        page = file.removesuffix(".rst")
        if page not in app.env.found_docs or (
            section and section not in app.env.get_doctree(page).ids
        ):
            logger.warning("the link to %s leads nowhere", link["page"], location=link)
        link["refuri"] = app.builder.get_relative_uri(here, page) + f"#{section}" * bool(section)
        link["internal"] = True


def entry_for(literal: nodes.literal, entries: dict[str, Any]) -> str | None:
    if not (found := NAME.fullmatch(text := literal.astext())):
        return None
    first, second, call = found.groups()
    if second:
        candidates = [f"{INSTANCES.get(first, first)}.{second}"]
    elif isinstance(literal.parent, nodes.term):  # a method, if only one class has it
        candidates = [name for name in entries if f".{name}".endswith(f".{first}")]
        candidates = [name.removeprefix("fastpool.") for name in candidates]
    else:  # a bare word such as ``wait`` may be somebody else's
        candidates = [first] * bool(call or first[0].isupper() or text.startswith("fastpool."))
    known = [name for each in candidates if (name := f"fastpool.{each}") in entries]
    return known[0] if len(known) == 1 else None


def link_names(app: Sphinx, tree: nodes.document, here: str) -> None:
    entries = app.env.domains.python_domain.objects
    for literal in list(tree.findall(nodes.literal)):
        if isinstance(literal.parent, nodes.reference | nodes.title | addnodes.download_reference):
            continue
        if name := entry_for(literal, entries):
            page = app.builder.get_relative_uri(here, entries[name].docname)
            address = f"{page}#{entries[name].node_id}"
            link = nodes.reference("", "", literal.deepcopy(), refuri=address, internal=True)
            literal.replace_self(link)


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", offer_files, priority=400)  # before Sphinx collects downloads
    app.connect("doctree-resolved", link_pages)
    app.connect("doctree-resolved", link_names)
