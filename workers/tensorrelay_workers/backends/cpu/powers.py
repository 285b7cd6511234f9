"""`x ** 2` at the speed of `x * x`, though the exponent is known only at the launch.

A vectorised loop computes both sides of a choice, so a fused kernel that raises to scalar powers gets three
variants: for squares, for exponents that take only products and a root, and for any exponent. They agree to
the bit, and are compiled together so that a new exponent compiles nothing. A GPU needs none of this, as its
threads branch.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tensorrelay_workers.backends.base import Block, Launch, Plan
from tensorrelay_workers.backends.staging import joined
from tensorrelay_workers.kernels import fused
from tensorrelay_workers.protocol.dtypes import COMPLEXES, FLOATS
from tensorrelay_workers.protocol.fused import SCALAR, Node
from tensorrelay_workers.protocol.signature import Signature

_CHEAP = {"f": (2, 0.5, -1, 1, 3, 4, 1.5, -0.5, -1.5), "c": (2, 0.5, -1, 1, 3), "i": (2, 1)}
"""The exponents that `shortcut_pow` knows, by the kind of dtype."""


def with_shortcuts(signature: Signature, prepare: Callable[[Signature], Plan]) -> Plan:
    nodes = fused.parse(signature.params.get("nodes", ()))
    scalars = [at for at, node in enumerate(nodes) if node.op == SCALAR]
    powers = {node for node in nodes if node.op == "pow" and node.operands[1] in scalars}
    if not powers:
        return prepare(signature)
    cheap = [(scalars.index(node.operands[1]), _CHEAP[_kind(node.dtype)]) for node in powers]

    def planned(rewrite: Callable[[Node], Node]) -> Plan:
        rewritten = tuple(rewrite(node) if node in powers else node for node in nodes)
        return prepare(signature._replace(params=signature.params | {"nodes": rewritten}))

    def join(squares: Launch, shortcuts: Launch, general: Launch) -> Launch:
        def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            run = squares
            for at, known in cheap:
                if scalars[at] not in known:
                    run = general
                    break
                if scalars[at] != 2:
                    run = shortcuts
            run(blocks, scalars)

        return launch

    plans = (
        planned(lambda node: Node("square", node.dtype, node.operands[:1], node.takes[:1])),
        planned(lambda node: node._replace(op="shortcut_pow")),
        prepare(signature),
    )
    return joined(plans, join)


def _kind(dtype: str) -> str:
    return "f" if dtype in FLOATS else "c" if dtype in COMPLEXES else "i"
