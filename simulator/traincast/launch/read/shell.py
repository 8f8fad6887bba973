"""The commands that a shell script would run, with no arguments and an empty environment. Nothing is run.

Variables, arrays, arithmetic, functions, `if` and `case` are followed; a loop's body counts once. A value that only
running would give stays as `${NAME}`.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from traincast.errors import InputError
from traincast.units import MIB

MAX_STATEMENTS = 100_000
MAX_VALUE_CHARACTERS = MIB
_UNKNOWN = re.compile(r"\$\{[^{}]*\}")
_EXPANSION = re.compile(r"\$\{?(\w+)(?:\[([^]]*)\])?(?:(:?[-=+?])(.*)(?=\}))?\}?", re.DOTALL)
_SPLIT = "\0"  # stands between the words that an expansion makes
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv,
    ast.Mod: operator.mod, ast.Pow: lambda base, power: base ** min(power, 64),
}  # fmt: skip
_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    "-eq": operator.eq, "-ne": operator.ne, "-lt": operator.lt, "-le": operator.le, "-gt": operator.gt,
    "-ge": operator.ge, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip


def _text(node: Node | None) -> str:
    return node.text.decode(errors="replace") if node and node.text else ""


class Shell:
    """`sourced` returns the text of a file that the script takes in, or nothing."""

    def __init__(self, variables: dict[str, list[str]], sourced: Callable[[str], str] = lambda _: "") -> None:
        self.variables, self.sourced = variables, sourced
        self.commands: list[list[str]] = []
        self.here_documents: list[str] = []
        self._functions: dict[str, Node] = {}
        self._statements = 0

    def follow(self, script: str) -> None:
        """Raises InputError if the script passes the limits."""
        try:
            self._run(self._parse(script))
        except RecursionError:
            raise InputError("the script nests or calls itself too deeply") from None

    def _parse(self, script: str) -> Node:
        self._statements += len(script) // 100
        script = re.sub(r"\\[ \t]+$", "\\\\", script, flags=re.MULTILINE)  # an editor's space after a backslash
        return Parser(Language(tree_sitter_bash.language())).parse(f"{script}\n".encode()).root_node

    def _run(self, node: Node) -> bool:
        """Follow a statement, and return whether it would succeed. What cannot be told fails."""
        self._statements += 1
        if self._statements > MAX_STATEMENTS:
            raise InputError(f"the script passes the limit of {MAX_STATEMENTS:,} statements")
        parts = [part for part in node.named_children if part.type != "comment"]
        match node.type:
            case "variable_assignment":
                self._assign(node)
            case "command":
                return self._command(node)
            case "function_definition":
                self._functions[_text(parts[0])] = parts[-1]
            case "heredoc_body":
                self.here_documents.append(self._inside(node))
            case "test_command":
                return bool(parts) and self._test(parts[0])
            case "compound_statement" if _text(node).startswith("(("):
                return bool(parts) and self._test(parts[0])
            case "negated_command":
                return not self._run(parts[0])
            case "list":
                first = self._run(parts[0])
                return self._run(parts[-1]) if first == any(one.type == "&&" for one in node.children) else first
            case "if_statement" | "elif_clause":
                return self._branch(node)
            case "case_statement":
                self._case(self._value(parts[0]), parts[1:])
            case "for_statement":
                self.variables[_text(parts[0])] = self._words(node.children_by_field_name("value"))[:1]
                self._run(parts[-1])
            case _:
                return all([self._run(part) for part in parts])  # noqa: C419 (every part runs)
        return True

    def _branch(self, node: Node) -> bool:
        """Follow the first branch whose condition holds, and return whether there is one."""
        then = next((at for at, part in enumerate(node.children) if part.type == "then"), 0)
        rest = [part for part in node.children[then:] if part.is_named]
        others = [part for part in rest if part.type in ("elif_clause", "else_clause")]
        if not all(self._run(part) for part in node.children[:then] if part.is_named):
            return any(self._run(part) for part in others)
        for part in rest[: len(rest) - len(others)]:
            self._run(part)
        return True

    def _case(self, value: str, items: list[Node]) -> None:
        for item in items:
            patterns = item.children_by_field_name("value")
            if any(fnmatchcase(value, self._value(pattern)) for pattern in patterns):
                self._run(item)
                return

    def _test(self, node: Node) -> bool:
        parts = node.children
        if node.type == "parenthesized_expression":
            return self._test(parts[1])
        if node.type == "unary_expression":
            if (sign := _text(parts[0])) == "!":
                return not self._test(parts[1])
            return sign in ("-n", "-z") and (sign == "-n") == bool(self._known(parts[1]))
        if node.type != "binary_expression":
            return self._known(node) not in ("", "0")
        sign = _text(parts[1])
        if sign in ("&&", "-a", "||", "-o"):
            return (all if sign in ("&&", "-a") else any)(map(self._test, (parts[0], parts[-1])))
        left, right = self._known(parts[0]), self._known(parts[-1])
        if sign in _COMPARISONS:
            numbers = self._number(left), self._number(right)
            return all(map(str.isdigit, numbers)) and _COMPARISONS[sign](*map(int, numbers))
        return fnmatchcase(left, right) != (sign == "!=")

    def _assign(self, node: Node) -> None:
        name, value = _text(node.child_by_field_name("name")), node.child_by_field_name("value")
        before = self.variables.get(name, []) if any(part.type == "+=" for part in node.children) else []
        if value and value.type == "array":
            self.variables[name] = before + self._words(value.named_children)
        else:
            self.variables[name] = ["".join(before) + (self._value(value) if value else "")]

    def _command(self, node: Node) -> bool:
        for part in node.named_children:
            if part.type == "variable_assignment":
                self._assign(part)
        name, *rest = self._words(part for part in node.named_children if part.type != "variable_assignment") or [""]
        if name in self._functions:
            self.variables |= {str(at): [word] for at, word in enumerate(rest, 1)} | {"@": rest}
            return self._run(self._functions[name])
        if name in ("source", ".") and rest:
            return self._run(self._parse(self.sourced(rest[0])))
        if name == "eval":
            return self._run(self._parse(" ".join(rest).replace("\n", " ")))
        if name == "let":
            self.variables |= {key: [self._number(sum_)] for key, _, sum_ in (one.partition("=") for one in rest)}
        elif name not in ("echo", "printf"):
            words = [name, *rest]
            for at, word in enumerate(words[2:]):
                if words[at].endswith("sh") and words[at + 1].endswith("c"):  # as in `srun bash -c "..."`
                    self._run(self._parse(word))
            self.commands.append(words)
        return name in ("true", ":")

    def _words(self, nodes: Iterable[Node]) -> list[str]:
        return [word for node in nodes for word in self._expanded(node).split(_SPLIT) if word]

    def _value(self, node: Node) -> str:
        return self._expanded(node, quoted=True).replace(_SPLIT, " ")

    def _known(self, node: Node) -> str:
        return self._number(_text(node)) if node.type == "variable_name" else _UNKNOWN.sub("", self._value(node))

    def _expanded(self, node: Node, *, quoted: bool = False) -> str:
        text = _text(node)
        match node.type:
            case "comment" | "file_redirect":
                return ""
            case "raw_string":
                return text[1:-1]
            case "string":
                return self._inside(node)[1:-1]
            case "concatenation" | "command_name":
                return "".join(self._expanded(part, quoted=quoted) for part in node.children)
            case "arithmetic_expansion":
                return self._number(self._inside(node).strip("$[]"))
            case "command_substitution":
                sum_ = re.fullmatch(r"(?:\$\(|`)\s*expr (.*)[)`]", self._inside(node))
                return self._number(re.sub(r"[\\'\"]", "", sum_[1])) if sum_ else "${COMMAND_OUTPUT}"
            case "simple_expansion" | "expansion":
                value = self._variable(node)
                return value if quoted else re.sub(r"\s+", _SPLIT, value)
        return re.sub(r"\\(.)", r"\1", text.replace("\\\n", ""))

    def _inside(self, node: Node) -> str:
        """Return a node's text with the expansions in it made, as between double quotes."""
        source, at, made = node.text or b"", 0, ""
        pending = node.named_children[::-1]
        while pending:
            part = pending.pop()
            if not part.type.endswith(("expansion", "substitution")):
                pending += part.named_children[::-1]
                continue
            start = part.end_byte - len((part.text or b"").lstrip()) - node.start_byte
            made += _unescaped(source[at:start]) + self._expanded(part, quoted=True)
            at = part.end_byte - node.start_byte
        return made + _unescaped(source[at:])

    def _variable(self, node: Node) -> str:
        text = _text(node).strip()
        if text in ("$@", "${@}", "$*"):
            return _SPLIT.join(self.variables.get("@", []))
        if not (parts := _EXPANSION.fullmatch(text)):
            return f"${{{re.sub('[^A-Za-z0-9_]', '', text)[:40] or 'ARGUMENT'}}}"
        name, index, sign, _ = parts.groups()
        items = self.variables.get(name, [])
        if index not in ("@", "*"):
            at = self._number(index or "0")
            items = items[int(at) :][:1] if at.isdigit() else []
        value = (" " if index == "*" else _SPLIT).join(items)
        if len(value) > MAX_VALUE_CHARACTERS:
            raise InputError(f"{name} passes the limit of {MAX_VALUE_CHARACTERS:,} characters")
        is_set = bool(_UNKNOWN.sub("", value))
        if sign and sign[-1] != "?" and is_set == (sign[-1] == "+"):
            value = " ".join(map(self._value, node.named_children[1:]))
            if sign[-1] == "=":
                self.variables[name] = [value]
            return value
        return value if name in self.variables or (sign and sign[-1] != "?") else f"${{{name}}}"

    def _number(self, sum_: str) -> str:
        """Return the whole number that a sum comes to, or a mark that it is not known."""
        known = re.sub(r"\$?([A-Za-z_]\w*)", lambda name: "".join(self.variables.get(name[1], ["?"])[:1]), sum_[:1000])
        if re.fullmatch(r"[-+*/%()\d\s_]{1,1000}", known):
            with suppress(SyntaxError, ValueError, ZeroDivisionError):
                return str(_evaluated(ast.parse(known.strip(), mode="eval").body))
        return next(iter(_UNKNOWN.findall(sum_ + known)), "${ARITHMETIC}")


def _unescaped(source: bytes) -> str:
    return re.sub(r'\\([$`"\\])', r"\1", source.decode(errors="replace").replace("\\\n", ""))


def _evaluated(node: Any) -> int:
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        number = _ARITHMETIC[type(node.op)](_evaluated(node.left), _evaluated(node.right))
    else:
        number = ast.literal_eval(node)
    if type(number) is not int or abs(number) >= 2**63:
        raise ValueError(number)
    return number
