"""`x ** 2` at the speed of `x * x`, though the exponent is known only at the launch.

A vectorised loop computes both sides of a choice, so a fused kernel that raises to scalar powers gets three
variants: for squares, for all of NumPy's shortcuts, and for any exponent. They agree to the bit, and are
compiled together so that a new exponent compiles nothing. A GPU needs none of this, as its threads branch.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tensorrelay_workers.backends.base import Block, Launch, Plan
from tensorrelay_workers.backends.staging import joined
from tensorrelay_workers.kernels import fused
from tensorrelay_workers.protocol.dtypes import COMPLEXES
from tensorrelay_workers.protocol.fused import SCALAR, Node
from tensorrelay_workers.protocol.signature import Signature

_SQUARES = frozenset((2,))
_SHORTCUTS = frozenset((2, 0.5, -1, 1))


def with_shortcuts(signature: Signature, prepare: Callable[[Signature], Plan]) -> Plan:
    nodes = fused.parse(signature.params.get("nodes", ()))
    scalars = [at for at, node in enumerate(nodes) if node.op == SCALAR]
    powers = {node for node in nodes if node.op == "pow" and node.operands[1] in scalars}
    if not powers:
        return prepare(signature)
    cheap = _SHORTCUTS | {3} if all(node.dtype in COMPLEXES for node in powers) else _SHORTCUTS
    positions = [scalars.index(node.operands[1]) for node in powers]

    def planned(rewrite: Callable[[Node], Node]) -> Plan:
        rewritten = tuple(rewrite(node) if node in powers else node for node in nodes)
        return prepare(signature._replace(params=signature.params | {"nodes": rewritten}))

    def join(squares: Launch, shortcuts: Launch, general: Launch) -> Launch:
        def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            exponents = {scalars[at] for at in positions}
            run = squares if exponents == _SQUARES else shortcuts if exponents <= cheap else general
            run(blocks, scalars)

        return launch

    plans = (
        planned(lambda node: Node("square", node.dtype, node.operands[:1], node.takes[:1])),
        planned(lambda node: node._replace(op="shortcut_pow")),
        prepare(signature),
    )
    return joined(plans, join)
