"""PyTorch's private API is used in one place, which checks at start-up that the API is there."""

import ast
import sys
from pathlib import Path

import pytest
from support.harness import Command

import gradsync


def test_private_api_is_used_in_one_module():
    package = Path(gradsync.__file__).parent
    trees = {
        path.relative_to(package): ast.parse(path.read_text())
        for path in package.rglob("*.py")
        if path.parent != package / "_compat" / "torch_private"
    }
    nodes = [(name, node) for name, tree in trees.items() for node in ast.walk(tree)]
    ours = {"_exit", "_getframe", "_native"}
    for _, node in nodes:
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            ours.add(getattr(node, "attr", None) or getattr(node, "id", None))
    foreign = [
        f"{name}:{node.lineno}"
        for name, node in nodes
        if (
            (isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1])
            and node.attr not in ours
        )
        or (
            (isinstance(node, ast.ImportFrom) and node.module.startswith("torch"))
            and "._" in "".join(f"{node.module}.{alias.name}" for alias in node.names)
        )
    ]
    assert not foreign


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        ("del torch._C._stash_obj_in_tls", "lacks torch._C._stash_obj_in_tls"),
        ("torch.__version__ = '2.4.1+cpu'", "PyTorch 2.4.1+cpu, which is too old"),
    ],
)
def test_pytorch_that_will_not_do_is_named_at_start_up(damage, phrase):
    start = f"import sys, torch; {damage}; from gradsync._cli import main; sys.exit(main())"
    job = Command(sys.executable, "-c", start, "run", "train.py").wait()
    assert job.code == 1 and phrase in job.output and "GRADSYNC_DISABLE=1" in job.output
    assert "Traceback" not in job.output
