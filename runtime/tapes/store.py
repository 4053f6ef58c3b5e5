"""The one place where a plan keeps what it has worked out for particular shapes."""

from collections.abc import Hashable
from typing import Any

KEPT_BYTES = 32 << 20
"""Of all the tapes of one plan, with the masks and positions that they hold."""
_ENTRY_BYTES = 2048  # about what Python's own objects take


class Tapes:
    """Those of one plan and of the plans nested in it. When they are too many, all are dropped."""

    def __init__(self) -> None:
        self.kept: dict[Hashable, Any] = {}
        """Bound steps by their operands, and the tapes of segments and of loops by their inputs."""
        self.size = 0

    def keep(self, key: Hashable, value: object, size: int = 0) -> None:
        self.size += size + _ENTRY_BYTES
        if self.size > KEPT_BYTES:
            self.kept, self.size = {}, size + _ENTRY_BYTES
        self.kept[key] = value
