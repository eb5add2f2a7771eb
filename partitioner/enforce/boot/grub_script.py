"""A parser for the part of GRUB's script language that selects a menu entry and builds its kernel command line."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, product

from msgspec import Struct

Variables = dict[str, tuple[str, ...]]
"""Every value that each variable can have. rtpart cannot evaluate conditions, so it follows all branches."""

_MAX_EXPANSIONS = 64
_DOUBLE_QUOTED = r'"(?:[^"\\]|\\.)*"'
_TOKEN = re.compile(
    rf"""(?P<ignored>\#[^\n]*|\\\n)|(?P<separator>[\n;])|(?:[^\s;'"\\]|\\[^\n]|'[^']*'|{_DOUBLE_QUOTED})+""", re.DOTALL
)
_VARIABLE = r"\$\{(?P<braced>\w+)\}|\$(?P<bare>\w+)"
_UNQUOTED_PART = re.compile(
    rf"""'(?P<literal>[^']*)'|(?P<quoted>{_DOUBLE_QUOTED})|\\(?P<escaped>.)|{_VARIABLE}|.""", re.S
)
_QUOTED_PART = re.compile(rf'\\(?P<escaped>["$\\])|{_VARIABLE}|.', re.DOTALL)
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_FIELD_SEPARATOR = "\0"


class Token(Struct, frozen=True):
    text: str
    start: int
    end: int


class Statement(Struct, frozen=True):
    tokens: tuple[Token, ...]
    blocks: tuple[str, ...]
    """The enclosing constructs, outermost first: `if`, `else`, `loop`, `function`, `submenu` or `menuentry`."""

    @property
    def command(self) -> str:
        return self.tokens[0].text


class MenuEntry(Struct, frozen=True):
    header: Statement
    body: tuple[Statement, ...]
    end: int
    """The offset after its closing brace."""


def parse_script(script: str) -> list[Statement]:
    """Return the commands of `script`. A block's header and its closing brace are statements outside that block."""
    statements: list[Statement] = []
    blocks: list[str] = []
    for tokens in _split_statements(script):
        while tokens and tokens[0].text in ("then", "do", "else"):
            if tokens.pop(0).text == "else" and blocks:
                blocks[-1] = "else"
        if not tokens:
            continue
        command = tokens[0].text
        if command in ("fi", "done", "}"):
            del blocks[-1:]
        if command == "{":
            blocks.append(statements[-1].command if statements else "function")
            continue
        statements.append(Statement(tuple(tokens), tuple(blocks)))
        if command in ("if", "while", "until", "for"):
            blocks.append("if" if command == "if" else "loop")
    return statements


def find_menu_entries(statements: Sequence[Statement]) -> Iterator[MenuEntry]:
    for index, header in enumerate(statements):
        if header.command == "menuentry":
            for end_index in range(index + 1, len(statements)):
                if len(statements[end_index].blocks) <= len(header.blocks):
                    body = tuple(statements[index + 1 : end_index])
                    yield MenuEntry(header, body, statements[end_index].tokens[0].end)
                    break


def get_assignment(statement: Statement) -> tuple[str, str] | None:
    """Return the variable name and the unexpanded value if `statement` is an assignment."""
    tokens = statement.tokens[1:] if statement.command == "set" else statement.tokens
    match = _ASSIGNMENT.fullmatch(tokens[0].text) if tokens else None
    return (match[1], match[2]) if match else None


def evaluate_assignments(
    statements: Iterable[Statement], initial: Variables, saved_environment: Mapping[str, str], depth: int = 0
) -> Variables:
    """Return the variables after `statements`. A statement nested deeper than `depth` blocks may not be executed."""
    variables = dict(initial)
    for statement in statements:
        assigned: Variables = {}
        if assignment := get_assignment(statement):
            assigned = {assignment[0]: tuple(" ".join(fields) for fields in expand_token(assignment[1], variables))}
        elif statement.command == "load_env":
            assigned = {name: (value,) for name, value in saved_environment.items()}
        for name, values in assigned.items():
            earlier = variables.get(name, ("",)) if len(statement.blocks) > depth else ()
            variables[name] = tuple(dict.fromkeys((*earlier, *values)))
    return variables


def expand_token(token_text: str, variables: Variables) -> list[tuple[str, ...]]:
    """Return the fields that `token_text` expands to, for each possible value of its variables."""
    names = list(dict.fromkeys(match["braced"] or match["bare"] for match in re.finditer(_VARIABLE, token_text)))
    combinations = islice(product(*(variables.get(name, ("",)) for name in names)), _MAX_EXPANSIONS)
    texts = (_substitute_variables(token_text, dict(zip(names, values, strict=True))) for values in combinations)
    return list(dict.fromkeys(tuple(filter(None, text.split(_FIELD_SEPARATOR))) for text in texts))


def format_for_kernel(fields: Iterable[str]) -> str:
    """Join `fields` like `grub_create_loader_cmdline`: escape quotes, and quote a field that contains a space."""
    escaped = (re.sub(r"""(["'\\])""", r"\\\1", field) for field in fields)
    return " ".join(f'"{field}"' if " " in field else field for field in escaped)


def parse_environment(block: str) -> dict[str, str]:
    """Parse a GRUB environment block, such as grubenv."""
    return dict(re.findall(r"^(\w+)=(.*)$", block, re.MULTILINE))


def _split_statements(script: str) -> Iterator[list[Token]]:
    tokens: list[Token] = []
    for match in _TOKEN.finditer(script):
        if match["ignored"]:
            continue
        token = Token(match[0], match.start(), match.end())
        if match["separator"] or token.text in ("{", "}"):
            yield tokens
            tokens = []
            if not match["separator"]:
                yield [token]
        else:
            tokens.append(token)
    yield tokens


def _substitute_variables(token_text: str, values: Mapping[str, str], is_quoted: bool = False) -> str:
    def replace_part(match: re.Match[str]) -> str:
        groups = match.groupdict()
        if name := groups["braced"] or groups["bare"]:
            return values[name] if is_quoted else re.sub(r"\s+", _FIELD_SEPARATOR, values[name])
        if groups.get("quoted"):
            return _substitute_variables(groups["quoted"][1:-1], values, is_quoted=True)
        return next((text for text in (groups.get("literal"), groups["escaped"]) if text is not None), match[0])

    return (_QUOTED_PART if is_quoted else _UNQUOTED_PART).sub(replace_part, token_text)
