"""Which names carry a value into a turn of a loop, or into a call, to some effect.

This is liveness analysis on the source. A sum that is only printed has no effect, and neither has
a name that is assigned before it is read.
"""

import ast
import builtins
import functools
import linecache
import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from types import CodeType
from typing import TypeGuard

Names = frozenset[str]
Scope = ast.Module | ast.FunctionDef | ast.Lambda

_REPORTS = re.compile(
    r"(^|[._])(print|log|logger|logging|plot|plt|show|report|display|wandb|mlflow|tqdm|pbar|bar"
    r"|writer|write|flush|add_scalars?|set_postfix|set_description)($|[._])"
)
_ADDS = frozenset(["append", "appendleft", "extend", "add", "add_", "update", "reset", "clear"])
_PURE = re.compile(
    r"(item|detach|cpu|numpy|tolist|mean|average|median|std|exp|sqrt|log|time|perf_counter|join"
    r"|stack|cat|tensor|array|size|eq|argmax|compute|items|values|get|sum|min|max|float|format)"
)
_WRAPPED = re.compile(r"\.(over|enumerate)\(")
_DESCRIBES = re.compile(r"(named_)?(parameters|modules|children|buffers)|train|eval|to|init_.*")
_NOTHING: Names = frozenset()


def scope_of(code: CodeType) -> Scope | None:
    """The source of `code`, or None where that is lost or in doubt."""
    module = _parsed("".join(linecache.getlines(code.co_filename)))
    if module is None or code.co_name == "<module>":
        return module
    found = [
        node
        for node in ast.walk(module)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))
        == code.co_firstlineno
    ]
    return found[0] if len(found) == 1 else None


def loop_at(scope: Scope, line: int) -> ast.For | None:
    loops = (node for node in ast.walk(scope) if isinstance(node, ast.For))
    return next((n for n in loops if n.lineno <= line <= (n.iter.end_lineno or 0)), None)


def assigned_in(loop: ast.For) -> Names:
    """The names that the loop gives a value which does not build on their last."""
    grown = {node.target for node in ast.walk(loop) if isinstance(node, ast.AugAssign)}
    return frozenset(n.id for n in _names(loop, ast.Store) if n not in grown)


def preset_in(loop: ast.For) -> Names:
    """What each turn does to an object before it uses it: `.heat` is set, or `reset()` called."""
    found, used = set(), set[str]()
    for statement in loop.body:
        nodes = list(ast.walk(statement))
        match statement:
            case ast.Assign([ast.Attribute(owner, name)], value):
                is_read = any(getattr(node, "attr", "") == name for node in ast.walk(value))
                if not is_read and _base(owner) not in used:
                    found.add(f".{name}")
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(id), name))) | ast.Assign(
                _, ast.Call(ast.Attribute(ast.Name(id), name))
            ) if id not in used and name.startswith("reset"):
                found.add(f"{name}()")
        used |= {_base(node.func) or "" for node in nodes if _is_plain_call(node)}
    return frozenset(found)


def computed_with(
    scope: Scope, loop: ast.For, models: Set[str], through: Callable[[str], Set[str]]
) -> Names:
    """The names that the wrapped loop around `loop` computes with `models` on its way there."""
    loops = (node for node in ast.walk(scope) if isinstance(node, ast.For) and node is not loop)
    around = [n for n in loops if loop in ast.walk(n) and _WRAPPED.search(ast.unparse(n.iter))]
    nodes = (node for outer in around[:1] for node in ast.walk(outer))
    earlier = [n for n in nodes if isinstance(n, ast.Assign | ast.Expr) and n.lineno < loop.lineno]
    found: set[str] = set()
    for node in sorted(earlier, key=lambda node: node.lineno):
        calls = (n for n in ast.walk(node.value) if isinstance(n, ast.Call))
        called = {name for call in calls for name in _runs(call)}
        read = {name.id for name in _names(node.value, ast.Load)}
        if read & found or called.union(*map(through, called)) & models:
            targets = node.targets if isinstance(node, ast.Assign) else [_added_to(node.value)]
            found |= _stored(filter(None, targets)) | {_base(t) or "" for t in targets if t}
    return frozenset(found - {""})


class Flow:
    """`kept` names count whatever is done to them. `through` gives those that a function reads."""

    def __init__(
        self, scope: Scope, kept: Set[str], through: Callable[[str], Set[str]] = lambda name: set()
    ) -> None:
        self._kept, self._through = kept, through
        self._aliases = _aliases(scope)
        self._exits: list[tuple[Names, Names]] = []  # what is live after `break` and `continue`
        self.into_turn: dict[ast.For, Names] = {}
        if isinstance(scope, ast.Lambda):
            is_addition = _added_to(scope.body) is not None
            body: list[ast.stmt] = [(ast.Expr if is_addition else ast.Return)(scope.body)]
        else:
            body = scope.body
        self.into_call = self._block(body, _NOTHING)[0]

    def _block(self, statements: Sequence[ast.stmt], live: Names) -> tuple[Names, bool]:
        """What is live before `statements`, and whether they have an effect."""
        effect = False
        for statement in reversed(statements):
            live, its = self._statement(statement, live)
            effect |= its
        return live, effect

    def _statement(self, node: ast.stmt, live: Names) -> tuple[Names, bool]:
        match node:
            case ast.Assign(targets, value):
                return self._assignment(targets, value, live, replaces=True)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                return self._assignment([target], value, live, replaces=True)
            case ast.AugAssign(target=target, value=value):
                return self._assignment([target], value, live, replaces=False)
            case ast.Expr(ast.Call(func) as call) if _REPORTS.search(ast.unparse(func)):
                called = [n.func for n in ast.walk(call) if _is_plain_call(n) and n is not call]
                return live | self._reads(*called), False
            case ast.Expr(value) if (owner := _added_to(value)) and isinstance(value, ast.Call):
                given = ast.Tuple([*value.args, *(keyword.value for keyword in value.keywords)])
                return self._assignment([ast.Attribute(owner, "")], given, live, replaces=False)
            case ast.Expr(value):
                return self._guarded([value], live, not isinstance(value, ast.Constant))
            case ast.If(test, body, orelse):
                (one, first), (other, second) = self._block(body, live), self._block(orelse, live)
                return self._guarded([test], one | other, first or second)
            case ast.With(items, body):
                inner, effect = self._block(body, live)
                bound = _stored(item.optional_vars for item in items if item.optional_vars)
                return self._guarded([i.context_expr for i in items], inner - bound, effect)
            case ast.For() | ast.While():
                return self._loop(node, live)
            case ast.Try(body, handlers, orelse, last):
                live = self._block(last, live)[0]
                ways = [
                    self._block(way, live)[0]
                    for way in ([*body, *orelse], *(h.body for h in handlers))
                ]
                return _NOTHING.union(*ways), True
            case ast.Break() | ast.Continue():
                return self._exits[-1][isinstance(node, ast.Continue)], True
            case ast.Return() | ast.Raise():
                return self._reads(node), True
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                return live - {name}, False
            case ast.Pass() | ast.Global() | ast.Nonlocal() | ast.Delete() | ast.Import():
                return live, False
        return live | self._reads(node), True

    def _assignment(
        self, targets: Sequence[ast.expr], value: ast.expr, live: Names, *, replaces: bool
    ) -> tuple[Names, bool]:
        bound = _stored(targets)
        changed = {name.id for target in targets for name in _owners(target)}
        effect = bool((bound | changed) & live or changed & (self._kept | self._aliases))
        if not effect:
            return self._guarded([value], live, False)
        return self._guarded([value, *targets], live - bound if replaces else live, True)

    def _loop(self, node: ast.For | ast.While, after: Names) -> tuple[Names, bool]:
        """A loop is taken to make at least one turn, as the one in which a run resumes does."""
        bound = _stored([node.target]) if isinstance(node, ast.For) else _NOTHING
        head = node.iter if isinstance(node, ast.For) else node.test
        ended, inner = self._block(node.orelse, after)[0], _NOTHING
        while True:
            again = ended | inner | (_NOTHING if isinstance(node, ast.For) else self._reads(head))
            self._exits.append((after, again))
            live, effect = self._block(node.body, again)
            self._exits.pop()
            if live - bound <= inner:
                break
            inner |= live - bound
        if isinstance(node, ast.For):
            self.into_turn[node] = inner
        return self._guarded([head], inner, effect)

    def _guarded(self, values: Sequence[ast.expr], live: Names, effect: bool) -> tuple[Names, bool]:
        """`values` count if what they decide has an effect. Their calls may have one anyway."""
        nodes = [node for value in values for node in ast.walk(value)]
        named = _stored(node.target for node in nodes if isinstance(node, ast.NamedExpr))
        if effect or named & live:
            return live - named | self._reads(*values), True
        calls = [node for node in nodes if isinstance(node, ast.Call) and not _is_pure(node)]
        return live | self._reads(*calls), bool(calls)

    def _reads(self, *nodes: ast.AST) -> Names:
        read: set[str] = set()
        for node in nodes:
            own = {n.arg for n in ast.walk(node) if isinstance(n, ast.arg)} | _stored([node])
            read |= {name.id for name in _names(node, ast.Load)} - own
        return frozenset(read.union(*map(self._through, read)))


@functools.lru_cache(maxsize=8)
def _parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source) if source else None
    except (SyntaxError, ValueError):  # the file was edited after it was loaded
        return None


@functools.lru_cache(maxsize=4096)
def _names(node: ast.AST, context: type) -> Sequence[ast.Name]:
    names = (inner for inner in ast.walk(node) if isinstance(inner, ast.Name))
    return [name for name in names if isinstance(getattr(name, "ctx", None), context)]


def _stored(nodes: Iterable[ast.AST]) -> Names:
    return frozenset(name.id for node in nodes for name in _names(node, ast.Store))


def _owners(target: ast.expr) -> Iterator[ast.Name]:
    """The objects that an assignment to `target` changes in place."""
    if isinstance(target, ast.Tuple | ast.List):
        for part in target.elts:
            yield from _owners(part)
    elif not isinstance(target, ast.Name | ast.Starred):
        yield ast.Name(_base(target) or "")


def _base(node: ast.expr) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _runs(call: ast.Call) -> set[str]:
    """The objects that a call may put to work: its own, and those that it is handed."""
    if isinstance(call.func, ast.Attribute) and _DESCRIBES.fullmatch(call.func.attr):
        return set()
    given = (node.id for node in call.args if isinstance(node, ast.Name))
    return {_base(call.func) or "", *given}


def _added_to(node: ast.expr) -> ast.expr | None:
    match node:
        case ast.Call(ast.Attribute(owner, method)) if method in _ADDS:
            return owner
    return None


@functools.lru_cache(maxsize=64)
def _aliases(scope: Scope) -> Names:
    """Names for a part of something else, as `group` is for one of an optimizer's."""
    found = {""} | {node.arg for node in ast.walk(scope) if isinstance(node, ast.arg)}
    for node in ast.walk(scope):
        match node:
            case ast.For(target):
                found |= _stored([target])
            case ast.Assign(targets, ast.Attribute() | ast.Subscript() | ast.Name()):
                found |= _stored(targets)
    return frozenset(found)


def _is_plain_call(node: ast.AST) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name)


def _is_pure(call: ast.Call) -> bool:
    if isinstance(call.func, ast.Name):
        return call.func.id != "next" and hasattr(builtins, call.func.id)
    return isinstance(call.func, ast.Attribute) and bool(_PURE.fullmatch(call.func.attr))
