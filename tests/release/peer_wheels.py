"""Reads the server flags of SGLang and vLLM from their wheels, without running any of their code.

`python -m tests.release.peer_wheels FOLDER` downloads the wheels into FOLDER, and writes the lists
in tests/data/peer-flags again.
"""

import ast
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZipFile

LISTS = Path(__file__).parents[1] / "data" / "peer-flags"
RELEASES = ("sglang-0.5.6", "sglang-1.0.1", "vllm-0.35.0")


@dataclass
class Declared:
    names: list[str]
    values: str  # how many follow the flag, as argparse counts: 0, 1, ?, + or *
    node: ast.AST  # its declaration


def download(release, folder):
    if not list(folder.glob(f"{release}-*.whl")):
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:"]
        subprocess.run([*pip, "--dest", folder, release.replace("-", "==")], check=True)
    return ZipFile(next(folder.glob(f"{release}-*.whl")))


def listing(release, folder):
    """A line for each spelling of each flag, with the number of values that it takes."""
    with download(release, folder) as wheel:
        flags = declared(release, wheel)
    return "".join(sorted({f"{name} {flag.values}\n" for flag in flags for name in flag.names}))


def default_of(flag):
    """As text, if the declaration states it as a constant other than None."""
    node = flag.node
    if isinstance(node, ast.AnnAssign):
        node = node.value
    if isinstance(node, ast.Call):
        node = next((each.value for each in node.keywords if each.arg == "default"), None)
    is_stated = isinstance(node, ast.Constant | ast.UnaryOp) and node is not flag.node
    return None if not is_stated or ast.literal_eval(node) is None else str(ast.literal_eval(node))


def declared(release, wheel):
    return list(_vllm(wheel) if release.startswith("vllm") else _sglang(wheel))


def _sglang(wheel):
    server_args = ast.parse(wheel.read("sglang/srt/server_args.py"))
    for call in _add_argument_calls(server_args):
        yield _from_argparse(_names(call), _keywords(call), call)
    for node in server_args.body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "REMOVED_FLAGS":
            yield from (Declared([key.value], "?", key) for key in node.value.keys)
    for module in _modules(wheel, "sglang/srt/arg_groups/fields/"):
        for field in ast.walk(module):
            if isinstance(field, ast.AnnAssign) and ast.unparse(field.annotation)[:2] == "A[":
                yield from _sglang_field(field)


def _sglang_field(field):
    kind, metadata, *_ = field.annotation.slice.elts
    kind = re.sub(r"^Optional\[(.*)\]$| \| None$", r"\1", ast.unparse(kind))
    keywords = _keywords(metadata) if isinstance(metadata, ast.Call) else {}
    if keywords.get("no_cli") == "True":
        return
    first = ast.literal_eval(keywords.get("cli_name", "None")) or _flag(field.target.id)
    names = [first, *ast.literal_eval(keywords.get("aliases", "[]"))]
    if "action" in keywords:
        extra = ast.parse(keywords.get("action_kwargs", "{}"), mode="eval").body
        pairs = zip(extra.keys, extra.values, strict=True)
        keywords |= {key.value: ast.unparse(value) for key, value in pairs}
    elif kind == "bool":
        keywords["action"] = "'store_true'"
    elif kind.lower().startswith("list[") and "type_parser" not in keywords:
        keywords.setdefault("nargs", "'+'")
    yield _from_argparse(names, keywords, field)


def _vllm(wheel):
    engine = ast.parse(wheel.read("vllm/engine/arg_utils.py"))
    frontend = ast.parse(wheel.read("vllm/entrypoints/common/cli_args.py"))
    classes = {
        node.name: {each.target.id: each for each in node.body if isinstance(each, ast.AnnAssign)}
        for module in (*_modules(wheel, "vllm/config/"), frontend)
        for node in module.body
        if isinstance(node, ast.ClassDef)
    }
    sources = dict(re.findall(r"(\w+) = get_kwargs\((\w+)\)\n", ast.unparse(engine)))
    for call in (*_add_argument_calls(engine), *_add_argument_calls(frontend)):
        keywords = _keywords(call)
        field = call
        if config := re.search(r"(\w+_kwargs)\['(\w+)'\]", keywords.get(None, "")):
            field = classes[sources[config[1]]][config[2]]
            keywords = _vllm_keywords(field) | keywords
        yield _with_inverses(_from_argparse(_names(call), keywords, field))
    # These lists are read as JSON, or given once for each item.
    single = re.findall(r"del frontend_kwargs\['(\w+)'\]\['nargs'\]", ast.unparse(frontend))
    for name, field in (classes["BaseFrontendArgs"] | classes["FrontendArgs"]).items():
        keywords = {} if name in single else _vllm_keywords(field)
        yield _with_inverses(_from_argparse([_flag(name)], keywords, field))


def _vllm_keywords(field):
    """What vLLM derives from a field's type."""
    outermost = re.sub(r"SkipValidation\[(.*)\]", r"\1", ast.unparse(field.annotation))
    while "[" in outermost:
        outermost = re.sub(r"\[[^\[\]]*\]", "", outermost)
    kinds = set(outermost.split(" | "))
    if kinds == {"bool", "str", "None"}:
        return {"nargs": "'?'"}
    if "bool" in kinds:
        return {"action": "argparse.BooleanOptionalAction"}
    return {"nargs": "'+'"} if kinds & {"list", "set", "tuple"} else {}


def _with_inverses(flag):
    """vLLM pairs each --enable-x that has a --no- form with --disable-x, and the reverse."""
    if any(name.startswith("--no-") for name in flag.names):
        for one, other in (("--enable-", "--disable-"), ("--disable-", "--enable-")):
            if flag.names[0].startswith(one):
                flag.names.append(other + flag.names[0].removeprefix(one))
    return flag


def _from_argparse(names, keywords, node):
    action = keywords.get("action", "")
    if "BooleanOptionalAction" in action:
        negations = [f"--no-{name[2:]}" for name in names if name.startswith("--")]
        return Declared(names + negations, "0", node)
    if "nargs" in keywords:
        return Declared(names, str(ast.literal_eval(keywords["nargs"]) or 1), node)
    is_switch = action in ("'store_true'", "DeprecatedAction", "DeprecatedStoreTrueAction")
    return Declared(names, "0" if is_switch else "1", node)


def _add_argument_calls(module):
    for node in ast.walk(module):
        is_method_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
        if is_method_call and node.func.attr == "add_argument" and _names(node):
            yield node


def _names(call):
    constants = [each.value for each in call.args if isinstance(each, ast.Constant)]
    return [name for name in constants if name.startswith("-")]


def _keywords(call):
    return {each.arg: ast.unparse(each.value) for each in call.keywords}


def _modules(wheel, folder):
    names = [name for name in wheel.namelist() if name.startswith(folder) and name.endswith(".py")]
    return [ast.parse(wheel.read(name)) for name in names]


def _flag(name):
    return "--" + name.replace("_", "-")


if __name__ == "__main__":
    for release in RELEASES:
        (LISTS / f"{release}.txt").write_text(listing(release, Path(sys.argv[1])))
