"""Finds the groups of a jaxpr's equations that can each become one launch.

The search follows the flow of data, and knows nothing of norms or activations as such.

1. Products are siblings if they multiply the same values.
2. An epilogue is what follows a product, or a pair of siblings, up to the last variable through
   which all uses of their results pass.
3. The other siblings share a launch, and take nothing with them but their biases.
4. A prologue is the arithmetic that only the siblings use, and a rotation after it. It may also
   compute and save one value that other steps use, such as the residual stream.
5. Where a group's result goes to one more product and nowhere else, the two form a chain.

A group is only a second way to compute its results from its inputs, and what it leaves unused is
dropped afterwards. So these rules decide the speed of a program, and never its values.
"""

import collections
import dataclasses
import heapq
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jax_fp4._arrays.formats import DENSE_DTYPES
from jax_fp4._fusion import expressions
from jax_fp4._fusion.expressions import Built, Unfusable, is_known, is_view
from jax_fp4._fusion.graph import Equation, Graph, variables
from jax_fp4._fusion.groups import Chain, Products, operand_of, problem_of
from jax_fp4._ops.matmul import arguments
from jax_fp4._ops.matmul.unquantized import dot_p

_MOST_PARTS = 4
_ROTATION_SIZES = (2, 4, 8, 16, 32)  # A larger one would keep the kernels from the whole group.
# These end an expert layer. If that becomes a routed call, XLA has no kernel to add steps to.
_WEIGHTED_SUMS = ("dot_general", "reduce_sum", "scatter-add")
_MOST_EQUATIONS = 128  # in one prologue or epilogue, which keeps the search linear in the program


def find_products(graph: Graph, may_save: bool = True) -> list[Products]:
    """A group for every product that can be in one, even if nothing is fused with it."""
    search = _Search(graph)
    siblings = search.siblings()
    # Epilogues go first, since the residual addition between two layers could belong to either.
    grouped = [search.with_epilogues(products) for products in siblings]
    activations = [
        search.activations(products, groups[0] if may_save and len(groups) == 1 else None)
        for products, groups in zip(siblings, grouped, strict=True)
    ]
    return [
        dataclasses.replace(group, activations=a, before=before, after=search.obstacle(group))
        for groups, (a, before) in zip(grouped, activations, strict=True)
        for group in groups
    ]


def find_chains(graph: Graph, groups: Sequence[Products]) -> list[Chain]:
    """The chains among `groups`, each of which is one equation of `graph`."""
    firsts = {group.results[0]: group for group in groups if group.function is not None}
    chains = []
    for down in sorted(groups, key=lambda group: graph.producer[group.results[0]]):
        if len(down.eqns) > 1 or isinstance(down.activations, Built):
            continue
        views = list(graph.views_behind(down.activations))
        up = firsts.get(views[-1]) if views else None
        if up is None or any(len(graph.users[v]) > 1 for v in views):
            continue
        first, second = up.problem, down.problem
        fits = (first.m, first.out_dtype) == (second.m, second.a.dtype)
        same_groups = _group_sizes(graph, up.eqns[0]) is _group_sizes(graph, down.eqns[0])
        position = graph.producer[up.results[0]]
        later = graph.since(down.inputs[1:], position)
        # A chain that saves a value stands where `up` stood, so these equations would move up.
        moves_effects = up.saved and any(graph.eqns[i].effects for i in later)
        if fits and same_groups and position not in later and not moves_effects:
            chains.append(Chain(up, down))
            firsts.pop(down.results[0], None)
    return chains


def _group_sizes(graph: Graph, product: JaxprEqn) -> Any:
    problem = problem_of(product)
    assert problem is not None
    return graph.source(product.invars[-1]) if problem.grouped else None


class _Search:
    """Products and other equations are known by their indices in the graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        problems = enumerate(map(problem_of, graph.eqns))
        self.problems = {i: problem for i, problem in problems if problem is not None}
        self.taken = set(self.problems)  # The equations that already belong to a group.
        self.obstacles: dict[tuple[int, ...], Unfusable] = {}  # To the epilogues of these products.

    def obstacle(self, group: Products) -> Unfusable | None:
        """What stopped the group's epilogue from being longer."""
        if len(group.results) > 1:
            return Unfusable("products that share a launch take no epilogue but a bias each")
        return self.obstacles.get(tuple(self.graph.producer[e.outvars[0]] for e in group.eqns))

    def siblings(self) -> list[list[int]]:
        found: dict[Any, list[list[int]]] = collections.defaultdict(list)
        for i, problem in self.problems.items():
            eqn = self.graph.eqns[i]
            # A given scale for quantising the activations might differ between siblings.
            has_own_scale = problem.quantize_a and problem.quantize_a.global_scale
            a, sizes = eqn.invars[0], _group_sizes(self.graph, eqn)
            roundings = frozenset(v.aval.dtype for v in self.graph.views_behind(a))
            shared = id(self.graph.source(a)), roundings, id(sizes)
            sets = found[i if has_own_scale else (shared, dataclasses.replace(problem, n=0))]
            if sets and self._are_ready(eqn.invars[1:], sets[-1][0]):
                sets[-1].append(i)
            else:
                sets.append([i])
        return [products for sets in found.values() for products in sets]

    def _are_ready(self, atoms: Sequence[Any], position: int) -> bool:
        """Whether `atoms` can be computed before that equation, without moving any product."""
        graph = self.graph
        later = graph.since(atoms, position)
        return not any(i == position or i in self.problems or graph.eqns[i].effects for i in later)

    def with_epilogues(self, siblings: list[int]) -> list[Products]:
        groups, left = [], list(siblings)
        for gate, up in itertools.combinations(siblings, 2):
            if gate in left and up in left and self.problems[gate] == self.problems[up]:
                for group, equations in itertools.islice(self._epilogues([gate, up]), 1):
                    groups.append(group)
                    self.taken |= equations
                    left.remove(gate)
                    left.remove(up)
        for start in range(0, len(left), _MOST_PARTS):
            products = left[start : start + _MOST_PARTS]
            group, equations = self._joined(products) if products[1:] else self._alone(*products)
            groups.append(group)
            self.taken |= equations
        return groups

    def _plain(self, products: Sequence[int]) -> tuple[Products, set[int]]:
        eqns = tuple(self.graph.eqns[i] for i in products)
        return Products(eqns, tuple(eqn.outvars[0] for eqn in eqns)), set()

    def _alone(self, product: int) -> tuple[Products, set[int]]:
        group, equations = next(self._epilogues([product]), self._plain([product]))
        if self._is_bias(group):
            group = dataclasses.replace(group, function=None)
        return group, equations

    def _is_bias(self, group: Products) -> bool:
        problem = problem_of(group.eqns[0])
        assert problem is not None
        has_room = problem.epilogue.bias is None and not problem.grouped
        addend = operand_of(group.function, "add") if has_room and group.function else None
        return addend is not None and addend.extent == "column"

    def _joined(self, products: list[int]) -> tuple[Products, set[int]]:
        """Siblings with a result each, which take their biases along if all have one."""
        biased = [
            found
            for i in products
            for found in itertools.islice(
                (e for e in self._epilogues([i]) if self._is_bias(e[0])), 1
            )
        ]
        results = tuple(group.results[0] for group, _ in biased)
        biases = tuple(group.operands[0] for group, _ in biased)
        dtypes = {(y.aval.dtype, b.aval.dtype) for y, b in zip(results, biases, strict=True)}
        if (
            len(biased) < len(products)
            or len(dtypes) > 1
            or not self._are_ready(biases, products[0])
        ):
            return self._plain(products)
        group = Products(tuple(self.graph.eqns[i] for i in products), results, operands=biases)
        return group, set().union(*(equations for _, equations in biased))

    def _epilogues(self, products: Sequence[int]) -> Iterator[tuple[Products, set[int]]]:
        """Each way to give the products one result, longest first, with its equations."""
        graph = self.graph
        eqns = tuple(graph.eqns[i] for i in products)
        values, rows = [eqn.outvars[0] for eqn in eqns], self.problems[products[0]].m
        bottlenecks, obstacle = self._bottlenecks(values)
        if obstacle is not None:
            self.obstacles[tuple(products)] = obstacle
        for result, after in reversed(bottlenecks):
            derived = {*values, *(v for i in after for v in graph.eqns[i].outvars)}
            operands = [v for i in after for v in variables(graph.eqns[i].invars)]
            equations, definitions, _ = self._private(operands, after, with_sums=False)
            definitions |= {v: graph.eqns[i] for i in after for v in graph.eqns[i].outvars}
            try:
                function, inputs = expressions.epilogue(result, rows, values, derived, definitions)
            except Unfusable as error:
                self.obstacles[tuple(products)] = Unfusable(error.reason, error.equation)
                continue
            if any(node.operands for node in function.expression.nodes):
                yield Products(eqns, (result,), None, function, inputs), {*after, *equations}

    def _bottlenecks(
        self, values: Sequence[Any]
    ) -> tuple[list[tuple[Any, list[int]]], Unfusable | None]:
        """The variables through which all uses of `values` pass, and the equations up to each.

        Also returns what ended the search, unless that is just the next product.
        """
        graph = self.graph
        after: list[int] = []
        found: list[tuple[Any, list[int]]] = []
        waiting = {v: set(graph.users[v]) for v in values}
        while waiting and len(after) < _MOST_EQUATIONS:
            i = min(min(users, default=graph.exit) for users in waiting.values())
            if i == graph.exit or i in self.taken:
                is_shared = len(set().union(*waiting.values())) > 1 or len(waiting) > 1
                return found, Unfusable("the result has several uses") if is_shared else None
            eqn = graph.eqns[i]
            if not is_known(eqn):
                return found, Unfusable("the kernels cannot compute a step after the product", eqn)
            after.append(i)
            waiting = {v: users - {i} for v, users in waiting.items() if users != {i}}
            waiting |= {v: set(graph.users[v]) for v in eqn.outvars if graph.users[v]}
            # XLA widens values for nothing as it reads them, so a wider result is no gain.
            widens = is_view(eqn) and _nbytes(eqn.outvars[0]) > _nbytes(eqn.invars[0])
            if len(waiting) == 1 and list(waiting) == eqn.outvars and not widens:
                found.append((eqn.outvars[0], list(after)))
        return found, None

    def _private(
        self, atoms: Sequence[Any], users: Collection[int], with_sums: bool, may_save: bool = False
    ) -> tuple[set[int], dict[Any, JaxprEqn], list[Any]]:
        """The equations behind `atoms` that serve only `users`, and the definitions to look into.

        Those include shared broadcasts and views, which cost nothing to repeat. With `may_save`
        they also include the last shared array of the size of `atoms`, which is returned too.
        """
        graph, owners = self.graph, set(users)
        definitions: dict[Any, JaxprEqn] = {}
        pending = [-graph.producer[v] for v in variables(atoms) if v in graph.producer]
        heapq.heapify(pending)
        seen, saved = set(users), list[Any]()
        while pending and len(definitions) < _MOST_EQUATIONS:
            i = -heapq.heappop(pending)
            eqn = graph.eqns[i]
            if i in seen or i in self.taken or not is_known(eqn, with_sums):
                continue
            seen.add(i)
            if all(graph.users[v] <= owners for v in eqn.outvars):
                owners.add(i)
            elif not _is_free(eqn):
                if not may_save or saved or not _can_save(eqn, atoms[0]):
                    continue
                owners.add(i)
                saved += eqn.outvars
            definitions |= dict.fromkeys(eqn.outvars, eqn)
            for v in variables(eqn.invars):
                if v in graph.producer:
                    heapq.heappush(pending, -graph.producer[v])
        # Another group may need to look into a view or a broadcast too.
        return {i for i in owners - set(users) if not _is_free(graph.eqns[i])}, definitions, saved

    def activations(
        self, siblings: list[int], only: Products | None
    ) -> tuple[Any, Unfusable | None]:
        """The prologue of the siblings, or else the variable that they multiply and the reason.

        Args:
            only: the siblings' one group, if their prologue may save a value.
        """
        graph, operands = self.graph, [self.graph.eqns[i].invars[0] for i in siblings]
        a, users, rows = operands[0], set(siblings), self.problems[siblings[0]].m
        matrix: Any = None
        if rotation := self._rotation(operands, siblings):
            users |= rotation
            *operands, matrix = graph.eqns[min(rotation)].invars
        built = only and self._saving_prologue(only, operands, users)
        _, definitions, _ = self._private(operands, users, with_sums=True)
        try:
            built = built or expressions.prologue(operands[0], rows, definitions)
        except Unfusable as error:
            return a, Unfusable(error.reason, error.equation)
        if matrix is not None:
            rotated = dataclasses.replace(built.expression, rotation=matrix.aval.shape[0])
            return Built(rotated, (*built.operands, matrix), built.saved), None
        if self._saves_a_launch(built):
            return built, None
        last = graph.producer.get(graph.source(a)) if variables([a]) else None
        if last is None or last in self.taken or graph.source(a) in definitions:
            return a, None
        if is_known(graph.eqns[last], with_sums=True):
            return a, Unfusable("the input is also used outside this call", graph.eqns[last])
        return a, Unfusable(
            "the kernels cannot compute the step before the product", graph.eqns[last]
        )

    def _rotation(self, operands: Sequence[Any], siblings: list[int]) -> set[int]:
        """The equations from a rotation to the siblings, if only they use it. Otherwise none."""
        graph = self.graph
        source = graph.source(operands[0])
        eqn = graph.definition(source)
        if eqn is None or not _is_rotation(eqn, self.problems[siblings[0]].k):
            return set()
        found = {graph.producer[source], *graph.ancestors(operands, lambda v: v is source)}
        users = set().union(*(graph.users[graph.eqns[i].outvars[0]] for i in found))
        return found if users <= {*found, *siblings} else set()

    def _saving_prologue(
        self, group: Products, operands: list[Any], users: set[int]
    ) -> Built | None:
        """A prologue with a norm that also writes a shared value, if that saves a launch."""
        graph = self.graph
        equations, definitions, saved = self._private(operands, users, True, may_save=True)
        if not saved:
            return None
        try:
            built = expressions.prologue(operands[0], group.problem.m, definitions, saved)
        except Unfusable:
            return None
        inside = {graph.producer[v] for v in definitions}
        # XLA would compute the shared value for free in the kernel that makes such an input.
        for v in variables(map(graph.source, built.operands)):
            eqn = graph.definition(v)
            is_from_xla = eqn is not None and graph.producer[v] not in self.taken
            is_private = v.aval.size == saved[0].aval.size and graph.users[v] <= inside
            if is_from_xla and is_private and eqn.primitive.name not in _WEIGHTED_SUMS:
                return None
        matrices = (graph.eqns[i].invars[1:] for i in users)
        needed = [*built.operands, *group.operands, *itertools.chain(*matrices)]
        if not built.expression.sums or not self._are_ready(needed, graph.producer[saved[0]]):
            return None
        self.taken |= equations
        return built

    def _saves_a_launch(self, prologue: Built) -> bool:
        """Whether XLA would need a kernel for this, and could not add it to the one before."""
        graph, (expression, operands, _) = self.graph, prologue
        pairs = zip(operands, expression.inputs, strict=True)
        sources = [graph.source(v) for v, x in pairs if x.varies_by_column]
        follows_xla = any(
            graph.producer[v] not in self.taken for v in sources if v in graph.producer
        )
        has_arithmetic = any(node.operands for node in expression.nodes)
        return bool(sources) and (bool(expression.sums) or (has_arithmetic and not follows_xla))


def _can_save(eqn: Equation, activations: Any) -> bool:
    kinds = [(v.aval.size, v.aval.dtype.name in DENSE_DTYPES) for v in eqn.outvars]
    return kinds == [(activations.aval.size, True)]


def _is_rotation(eqn: Equation, k: int) -> bool:
    """Whether `eqn` multiplies each run of a row of `k` by one small float32 matrix."""
    if eqn.primitive is dot_p:
        product = eqn.params["operation"].product
        axes, is_exact = product.axes, product.exact
        fits = axes.b == (*axes.a[-1:], *axes.out[-1:]) and axes.a[:-1] == axes.out[:-1]
    elif eqn.primitive.name == "dot_general":
        is_exact = arguments.is_exact("intercept", eqn.params["precision"] or "default")
        fits = eqn.params["dimension_numbers"] == (((eqn.invars[0].aval.ndim - 1,), (0,)), ((), ()))
    else:
        return False
    matrix = eqn.invars[1].aval
    is_small = any(matrix.shape == (size, size) and k % size == 0 for size in _ROTATION_SIZES)
    return fits and is_small and matrix.dtype == "float32" and not is_exact and len(eqn.invars) == 2


def _nbytes(v: Any) -> int:
    return v.aval.size * v.aval.dtype.itemsize


def _is_free(eqn: JaxprEqn) -> bool:
    """Whether reading the operand of `eqn` costs no more than reading its result."""
    repeats = is_view(eqn) or eqn.primitive.name == "broadcast_in_dim"
    return repeats and _nbytes(eqn.invars[0]) <= _nbytes(eqn.outvars[0])
