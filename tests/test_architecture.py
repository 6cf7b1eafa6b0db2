"""Imports point down the package's layers with no cycle, and dependencies have no upper bounds."""

import ast
import re
from graphlib import CycleError, TopologicalSorter
from importlib.metadata import metadata, requires, version

import pytest
from helpers.support import ROOT, run_python
from packaging.requirements import Requirement

LAYERS = [
    "cli",
    "server",
    "training",
    "tts",
    "evaluation plots",
    "lm",
    "corpus",
    "sources",
    "tokenizer detokenizer",
    "streaming",
    "codecs rfwave",
    "placement",
    "nn",
    "runtime",
    "budget audio",
    "tokens",
    "config",
    "events",
    "spec io",
    "validation arithmetic",
    "arrays",
    "errors lazy",
]
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in names.split()}
PACKAGE = ROOT / "rubato_sdk"
MODULE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}


def find_imports(source):
    """Return the package's modules that `source` imports, inside functions and type checks too."""
    imported = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                imported.add(submodule if submodule in MODULE_PATHS else node.module)
    return imported & MODULE_PATHS.keys()


def get_top_level_name(module):
    return module.partition(".")[2].partition(".")[0]


IMPORTS = {module: find_imports(path.read_bytes()) for module, path in MODULE_PATHS.items()}


def test_imports_have_no_cycle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == IMPORTS.keys()


def test_cycle_check_detects_an_import_inside_a_function():
    source = "def load():\n    from rubato_sdk.tokenizer import Tokenizer"
    with pytest.raises(CycleError):
        TopologicalSorter(IMPORTS | {"rubato_sdk.spec": find_imports(source)}).prepare()


def test_no_module_imports_a_higher_layer():
    assert set(map(get_top_level_name, MODULE_PATHS)) == {*LAYER_INDICES, ""}
    violations = [
        (module, imported)
        for module, imports in IMPORTS.items()
        for imported in imports
        if get_top_level_name(module)
        not in ("cli", "server")  # they use the package's lazy exports
        and LAYER_INDICES.get(get_top_level_name(imported), -1)
        < LAYER_INDICES.get(get_top_level_name(module), -1)
    ]
    assert violations == []


def test_only_the_codecs_package_and_codec_training_import_a_codec():
    importers = {
        module
        for module, imports in IMPORTS.items()
        if any(re.match(r"rubato_sdk\.codecs\.(mimi|rubato)", imported) for imported in imports)
        and not module.startswith("rubato_sdk.training.codec.")
    }
    assert set(map(get_top_level_name, importers)) == {"codecs"}


def test_private_torch_apis_are_confined_to_one_module():
    pattern = re.compile(r"\btorch\.(_[a-zA-Z]|ops\.)")
    users = [name for name, path in MODULE_PATHS.items() if pattern.search(path.read_text("utf-8"))]
    assert users == ["rubato_sdk.runtime.private_api"]


def test_lowest_layers_do_not_import_torch():
    code = "".join(
        f"import {module}\n"
        for module in MODULE_PATHS
        if LAYER_INDICES.get(get_top_level_name(module), 0) >= LAYER_INDICES["budget"]
    )
    assert run_python(f"{code}import sys; print('torch' in sys.modules)") == "False\n"


def test_recipe_directory_does_not_shadow_hugging_face_tokenizers():
    assert not (ROOT / "tokenizers" / "__init__.py").exists()


def test_no_dependency_has_an_upper_bound():
    requirements = [line.partition(";")[0] for line in requires("rubato-sdk")]
    assert any(line.startswith("torch>=") for line in requirements)
    assert [line for line in requirements if re.search("<|==|~=", line)] == []


def test_no_dependency_excludes_the_installed_torch_or_transformers():
    extras = set(metadata("rubato-sdk").get_all("Provides-Extra")) - {"test", "dev"}
    pending = [("rubato-sdk", extra) for extra in extras]
    visited = set()
    checked = set()
    while pending:
        name, extra = package = pending.pop()
        if package in visited:
            continue
        visited.add(package)
        for requirement in map(Requirement, requires(name) or []):
            if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
                continue
            if requirement.name in ("torch", "transformers"):
                installed = version(requirement.name)
                assert requirement.specifier.contains(installed, prereleases=True), name
                checked.add(requirement.name)
            pending += [(requirement.name, extra) for extra in ("", *requirement.extras)]
    assert checked == {"torch", "transformers"}
