"""The layout that `docs/architecture.md` describes."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys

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
    "top_k": {"_runtime", "_attention", "fmha"},
    "integrations": {"_runtime", "_attention", "fmha", "flex", "top_k", "flash_attn_interface"},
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


INTERFACES = [
    module
    for module in FILES
    if family(module) in {*MAY_IMPORT, "compat"} - {"_runtime", "_attention", "sparse24", "indexing", "layers"}
]
ENGINE_INSIDES = tuple(f"fusedops._attention.{name}" for name in ("plans", "backends", "adapters"))
OWN_ROUTE = re.compile(r"\.arch\b|get_device_capability|\bHOPPER\b|\bdescribe\(|\bplan_for\(")


def test_interfaces_leave_backends_and_cards_to_the_engine():
    assert "fusedops.flex._functions" in INTERFACES
    assert not [(module, each) for module in INTERFACES for each in imports(module) if each.startswith(ENGINE_INSIDES)]
    assert not [module for module in INTERFACES if OWN_ROUTE.search(FILES[module].read_text())]
    assert OWN_ROUTE.search(FILES["fusedops._attention.plans.preference"].read_text())


def test_flex_has_no_autograd_node_or_attention_operator_of_its_own():
    sources = [path.read_text() for module, path in FILES.items() if family(module) == "flex"]
    assert sources and not [text for text in sources if re.search(r"autograd\.Function|torch\.library", text)]


def test_importing_installs_no_import_hook():
    program = "import sys, torch; hooks = list(sys.meta_path); import fusedops; assert sys.meta_path == hooks"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_tests_share_code_only_through_support():
    sources = [path.read_text() for path in (ROOT / "tests").rglob("*.py")]
    imported = {found for text in sources for found in re.findall(r"(?m)^ *from (tests\.\w+|\.+\w*)", text)}
    assert imported == {"tests.support"}


def test_the_links_of_the_docs_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)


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
