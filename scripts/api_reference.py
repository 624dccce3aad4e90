"""Writes the API reference from the docstrings: `python -m scripts.api_reference`."""

import inspect
import pathlib
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import pallas_attn as pa
from scripts import marks

PAGE = pathlib.Path(__file__).parents[1] / "docs/api.md"

_TOPICS = {
    "The cache": r"PagedKVCache.*|append_kv|LatentCache.*|append_latent|token_.*",
    "Pages": r"PageAllocator.*|copy_slots|read_kv",
    "Decode": r"paged_decode|plan_decode|DecodePlan.*|merge_states",
    "Sparse attention": r"select_tokens|sparse_decode",
    "Prefill": r"paged_prefill|prefill",
    "Hybrid layers": r"causal_conv|kda_.*",
    "Several devices": r"context_parallel_.*",
    "Debugging": r"check_.*|FallbackWarning",
    "Adapters": r"compat\..*",
}


def public() -> Iterator[tuple[str, Any]]:
    """Yields every public function, class, method and property, with its name."""
    for module, prefix in ((pa, ""), (pa.compat, "compat.")):
        for name in module.__all__:
            if inspect.ismodule(value := getattr(module, name)):
                continue
            yield prefix + name, value
            members = vars(value) if inspect.isclass(value) else {}
            for member, found in members.items():
                if member[0] != "_" and hasattr(found, "__get__"):
                    yield f"{name}.{member}", getattr(value, member)


def signature(name: str, value: Any) -> str:
    """Returns how to call `value`, with no annotations. A private constructor is left out."""
    is_cache = value in (pa.PagedKVCache, pa.LatentCache)
    if isinstance(value, property) or (inspect.isclass(value) and not is_cache):
        return name
    parameters = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
    return name + str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def _markdown(paragraph: str) -> str:
    heading, _, body = paragraph.partition("\n")
    if heading in ("Args:", "Attributes:"):
        entries = (x.split(": ", 1) for x in re.split(r"\n(?=\S)", textwrap.dedent(body)))
        rows = (f"| `{name}` | {' '.join(text.split())} |" for name, text in entries)
        return "\n".join(["| Name | Meaning |", "|---|---|", *rows])
    if heading == "Returns:":
        return f"**Returns** {body.strip()[0].lower()}{textwrap.dedent(body)[1:]}"
    return f"```pycon\n{paragraph}\n```" if heading.startswith(">>>") else paragraph


def _entry(name: str, value: Any) -> str:
    text = inspect.getdoc(value) or ""
    if isinstance(value, property):
        return f"- `{name}`: {text}"
    parts = [f"### {name}"]
    if (call := signature(name, value)) != name:
        parts.append(f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```")
    return "\n\n".join([*parts, *map(_markdown, text.split("\n\n"))])


def current_page() -> str:
    """Returns the page with today's entries between its markers."""
    topics: dict[str, list[tuple[str, Any]]] = {topic: [] for topic in _TOPICS}
    for name, value in public():
        (topic,) = (x for x, pattern in _TOPICS.items() if re.fullmatch(pattern, name))
        topics[topic].append((name, value))
    index, sections = ["| Topic | Names |", "|---|---|"], []
    for topic, entries in topics.items():
        names = [name for name, value in entries if not isinstance(value, property)]
        links = (f"[`{name}`](#{name.lower().replace('.', '')})" for name in names)
        index.append(f"| {topic} | {', '.join(links)} |")
        sections += [f"## {topic}", *(_entry(*entry) for entry in entries)]
    text = "\n\n".join(["\n".join(index), *sections]) + "\n"
    return marks.fill(PAGE.read_text(), "reference", text)


if __name__ == "__main__":
    PAGE.write_text(current_page())
