"""Writes docs/reference.md from the docstrings: python docs/build_reference.py"""

import ast
import inspect
import textwrap
from functools import cached_property
from importlib import import_module
from pathlib import Path

REFERENCE_PATH = Path(__file__).with_name("reference.md")
PACKAGES = ("", ".corpus", ".lm", ".tts", ".server", ".evaluation")
HEADER = """# API reference

Every exported name, with its public methods. `python docs/build_reference.py` writes this page
from the docstrings.
"""
INDENT = "    "


def format_docstring(text: str | None) -> list[str]:
    if not text:
        return []
    closing = '\n"""' if "\n" in text else '"""'
    return [textwrap.indent(f'"""{text}{closing}', INDENT)]


def format_function(function: object) -> str:
    """Return the decorators, signature and docstring of `function`, as its source has them."""
    source = textwrap.dedent(inspect.getsource(function))
    (node,) = ast.parse(source).body
    signature = source.splitlines()[: node.body[0].lineno - 1]
    return "\n".join(signature + (format_docstring(inspect.getdoc(function)) or [f"{INDENT}..."]))


def format_fields(class_: type) -> list[str]:
    """Return the public annotated attributes of `class_`, with their docstrings."""
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(class_))).body
    lines = []
    for statement, following in zip(node.body, [*node.body[1:], None], strict=True):
        if isinstance(statement, ast.AnnAssign) and not statement.target.id.startswith("_"):
            lines.append(INDENT + ast.unparse(statement))
            if isinstance(following, ast.Expr):
                lines += format_docstring(inspect.cleandoc(following.value.value))
    return lines


def format_class(class_: type) -> str:
    own_classes = [base for base in class_.__mro__ if base.__module__.startswith("rubato_sdk")]
    header = [f"class {class_.__name__}:", *format_docstring(inspect.getdoc(class_))]
    sections = ["\n".join(header + format_fields(class_))]
    members = {name: member for base in own_classes[::-1] for name, member in vars(base).items()}
    has_factory = "from_pretrained" in members
    for name, member in members.items():
        if isinstance(member, property | cached_property):
            member = member.fget if isinstance(member, property) else member.func
        function = inspect.unwrap(member)
        is_public = not name.startswith("_") or (name == "__init__" and not has_factory)
        if is_public and inspect.isfunction(function) and "<" not in function.__code__.co_filename:
            sections.append(textwrap.indent(format_function(function), INDENT))
    return "\n\n".join(sections)


def build_reference() -> str:
    sections = [HEADER]
    for suffix in PACKAGES:
        package = import_module(f"rubato_sdk{suffix}")
        sections.append(f"## {package.__name__}\n\n{package.__doc__}\n")
        for name in package.__all__:
            value = getattr(package, name)
            code = format_class(value) if isinstance(value, type) else format_function(value)
            sections.append(f"### {name}\n\n```text\n{code}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    REFERENCE_PATH.write_text(build_reference(), encoding="utf-8")
