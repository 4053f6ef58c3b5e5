"""The typed tensor IR, its primitives, and the machinery that executes it."""

# Primitives decompose through a Builder, whose shorthands emit primitives. The two can import each
# other only in this order.
from quantir.runtime import primitives
