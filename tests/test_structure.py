"""The layout that `docs/architecture.md` describes."""

import ast
import graphlib
import importlib.util
import re

import pytest

from tests.support import ROOT

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "fusedops").rglob("*.py")
}
MAY_IMPORT = {
    "_runtime": set(),
    "_attention": {"_runtime"},
    "sparse24": {"_runtime"},
    "indexing": {"_runtime"},
    "fmha": {"_runtime", "_attention"},
    "flex": {"_runtime", "_attention"},
    "layers": {"_runtime", "_attention", "fmha"},
    "flash_attn": {"_runtime", "_attention", "fmha", "layers"},
    "flash_attn_interface": {"_attention", "fmha", "flash_attn"},
    "tree_attention": {"_attention", "fmha"},
    "distributed": {"_runtime", "_attention", "fmha"},
    "integrations": {"_runtime", "_attention", "fmha", "flex"},
}


def imports(module):
    """Our modules that it imports. Those inside functions count, and those only for type checking do not."""
    path = FILES[module]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    tree = ast.parse(path.read_text())
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield from [name for name in (f"{source}.{alias.name}", source) if name in FILES][:1]


def family(module):
    return module.partition(".")[2].partition(".")[0]


def test_imports_run_one_way():
    wrong = [
        (module, imported)
        for module in FILES
        if family(module) in MAY_IMPORT
        for imported in imports(module)
        if family(imported) not in MAY_IMPORT[family(module)] | {family(module)}
    ]
    assert not wrong


def test_there_is_no_import_cycle():
    graph = {module: set(imports(module)) - {module} for module in FILES}
    assert "fusedops._attention.plans.planning" in graph["fusedops._attention.routes"]
    graphlib.TopologicalSorter(graph).prepare()


PRIVATE = re.compile(r"\b(torch|aten|environ|Tensor)(\.\w+)*\._[a-zA-Z]\w*|from torch[\w.]* import _\w+")


def private_names(path):
    tree = ast.parse(path.read_text())
    uses = [node for node in ast.walk(tree) if isinstance(node, (ast.Attribute, ast.Import, ast.ImportFrom))]
    return {
        found[0] for node in uses if (found := PRIVATE.search(ast.unparse(node))) and "ops.fusedops" not in found[0]
    }


def test_one_module_holds_the_private_names_of_pytorch():
    found = {module: private_names(path) for module, path in FILES.items()}
    assert "torch._C" in found.pop("fusedops._runtime.torch_private")
    assert not {module: names for module, names in found.items() if names}


def chained_statements(source):
    """Lines on which a comma outside all brackets follows a call or an assignment."""
    for line in source.splitlines():
        flat = re.sub(r'"[^"]*"|//.*', "", line).strip()
        while (simpler := re.sub(r"\([^()]*\)|\{[^{}]*\}|\[[^][]*\]|<[^<>]*>", "@", flat)) != flat:
            flat = simpler
        if re.fullmatch(r"((if|for|while|else|constexpr|@) )*[\w.@+]+( [-+*]?= [^,]+)?, [^(){}]+;", flat):
            yield line


@pytest.mark.parametrize("line", ["a.wait(), pin(x);", "if (a) b = c, d = e;", "++i, f(a, b);"])
def test_a_comma_operator_is_noticed(line):
    assert list(chained_statements(line)) == [line]


def test_the_kernels_have_no_comma_operators():
    assert not [line for path in (ROOT / "csrc").rglob("*.cu*") for line in chained_statements(path.read_text())]
