"""Lists the public names of `extender` and `policy`. Run as a module in a release, it prints that release's list."""

import ast
import json
from pathlib import Path


def public_api(root):
    """By `module:name` or `module:Class.member`: a callable's arguments in order, or None for a value."""
    found = {}
    for path in sorted(path for package in ("extender", "policy") for path in (root / package).rglob("*.py")):
        module = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        if "._" not in module:
            found[f"{module}:"] = None
            found |= {f"{module}:{name}": arguments for name, arguments in _definitions(ast.parse(path.read_text()))}
    return found


def _definitions(scope):
    for node in scope.body:
        for name, arguments in _defined_by(node, isinstance(scope, ast.ClassDef)):
            if not any(part.startswith("_") for part in name.split(".")):
                yield name, arguments


def _defined_by(node, in_class):
    if isinstance(node, ast.ClassDef):
        yield node.name, _constructor_arguments(node)
        yield from ((f"{node.name}.{name}", arguments) for name, arguments in _definitions(node))
        yield from ((f"{node.name}.{name}", None) for name in instance_attributes(node))
    elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        decorators = " ".join(map(ast.unparse, node.decorator_list))
        is_value = "property" in decorators or "click." in decorators or "shared" in decorators
        yield node.name, None if is_value else _arguments(node)[in_class:]
    elif isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        yield from ((n.id, None) for target in targets for n in ast.walk(target) if isinstance(n, ast.Name))


def instance_attributes(class_node):
    assigned = (n for n in ast.walk(class_node) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    return list(dict.fromkeys(n.attr for n in assigned if ast.unparse(n.value) == "self"))


def _constructor_arguments(node):
    if init := next((n for n in node.body if getattr(n, "name", "") == "__init__"), None):
        return _arguments(init)[1:]
    if "dataclass" in " ".join(map(ast.unparse, node.decorator_list)) or "NamedTuple" in map(ast.unparse, node.bases):
        declared = [n for n in node.body if isinstance(n, ast.AnnAssign) and "init=False" not in ast.unparse(n)]
        return [n.target.id for n in declared if not n.target.id.startswith("_")]
    return None


def _arguments(function):
    """A keyword-only one is marked with `*`."""
    return [a.arg for a in function.args.args] + [f"*{a.arg}" for a in function.args.kwonlyargs]


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(arguments)}" for name, arguments in public_api(Path.cwd()).items())
    print("{\n" + ",\n".join(lines) + "\n}")
