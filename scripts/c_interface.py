"""Records what compiled callers and their sources rely on in the header, or checks it.

Usage: c_interface.py record|check HEADER RECORD

The record is a list of facts, with the layouts of a 64-bit machine. A check fails if one of them no
longer holds, and ignores new ones. tests/install/run checks that the library exports exactly the
functions that the header marks.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Node = dict[str, Any]
Fact = tuple[str, ...]  # a printf format, then the C expressions of its numbers

SIZED_BY_THE_JOB = {"halfstep_group", "halfstep_tensor"}
MAY_GROW = " bytes or more"


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def children(node: Node, kind: str) -> list[Node]:
    return [child for child in node.get("inner", []) if child.get("kind") == kind]


def struct_facts(name: str, fields: list[Node]) -> Iterator[Fact]:
    grows = name in SIZED_BY_THE_JOB or fields[0]["name"] == "struct_size"
    yield f"size of {name}: %lld{MAY_GROW if grows else ' bytes'}", f"sizeof({name})"
    yield f"alignment of {name}: %lld", f"_Alignof({name})"
    for field in fields:
        if field["name"] != "reserved":
            place = f"offsetof({name}, {field['name']})"
            yield f"field {name}.{field['name']}: {field['type']['qualType']} at %lld", place


def declared_facts(node: Node) -> Iterator[Fact]:
    kind, name = node["kind"], node.get("name", "")
    for constant in children(node, "EnumConstantDecl"):
        if constant["name"].startswith("HALFSTEP_"):
            yield f"constant {constant['name']}: %lld", constant["name"]
    if not name.startswith("halfstep_"):
        return
    if kind == "FunctionDecl":
        linkage = "exported" if children(node, "VisibilityAttr") else "not exported"
        yield (f"function {name}: {node['type']['qualType']}, {linkage}",)
    elif kind == "TypedefDecl":
        yield (f"type {name}: {node['type']['qualType']}",)
    elif kind == "EnumDecl":
        yield f"size of {name}: %lld bytes", f"sizeof({name})"
    elif fields := children(node, "FieldDecl"):
        yield from struct_facts(name, fields)


def macro_facts(header: Path) -> list[str]:
    macros = re.findall(r"#define (HALFSTEP_\S+) ?(.*)", output("clang", "-E", "-dM", header))
    free_to_change = {"HALFSTEP_H", "HALFSTEP_VERSION"}
    return [f"macro {name}: {'defined' if name in free_to_change else to}" for name, to in macros]


def describe(header: Path) -> list[str]:
    tree = json.loads(output("clang", "-fsyntax-only", "-Xclang", "-ast-dump=json", header))
    prints = "".join(
        f'printf("{text}\\n"{"".join(f", (long long){number}" for number in numbers)});\n'
        for node in tree["inner"]
        for text, *numbers in declared_facts(node)
    )
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "facts.c"), Path(folder, "facts")
        source.write_text(f"#include <stdio.h>\nint main(void) {{\n{prints}}}\n")
        output("clang", "-include", header, source, "-o", program)
        return sorted(macro_facts(header)) + output(program).splitlines()


def still_holds(recorded: str, now: str) -> bool:
    if recorded.endswith(MAY_GROW) and now.endswith(MAY_GROW):
        return int(now.removesuffix(MAY_GROW)) >= int(recorded.removesuffix(MAY_GROW))
    return now == recorded


def check(header: Path, record: Path) -> int:
    recorded = dict(line.split(": ", 1) for line in record.read_text().splitlines())
    now = dict(line.split(": ", 1) for line in describe(header))
    broken = [key for key, fact in recorded.items() if not still_holds(fact, now.get(key, ""))]
    for key in broken:
        print(f"{header}: {key} was {recorded[key]}, and is now {now.get(key, 'gone')}")
    if broken:
        print("This breaks existing callers. If that is meant, run `make interfaces`.")
        return 1
    new = len(now.keys() - recorded.keys())
    print(f"C interface: {len(recorded)} facts hold; {new} more await `make interfaces`")
    return 0 if recorded else 1


def main(action: str, header: str, record: str) -> int:
    if action == "record":
        Path(record).write_text("\n".join(describe(Path(header))) + "\n")
        return 0
    return check(Path(header), Path(record))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
