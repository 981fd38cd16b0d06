"""Board profiles, which turn counted work into modelled time and energy. See docs/meters.md for sources."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Board:
    flops_per_s: float
    busy_w: float
    idle_w: float
    memory_bytes: float
    link_bytes_per_s: float = 1e6
    light: bool = False  # whether it is too small for torch

    def transfer_s(self, size_bytes: float) -> float:
        return size_bytes / self.link_bytes_per_s

    def time_s(self, flops: float, size_bytes: float = 0) -> float:
        return flops / self.flops_per_s + self.transfer_s(size_bytes)

    def energy_j(self, flops: float, size_bytes: float = 0) -> float:
        return flops / self.flops_per_s * self.busy_w + self.transfer_s(size_bytes) * self.idle_w


FLOWER_BYTES = 200e6  # of a device's memory: a SuperNode, its executor, a ClientApp and `device up`

BOARDS = {
    "pi4": Board(flops_per_s=24e9, busy_w=7.2, idle_w=1.6, memory_bytes=2e9),
    "pi5": Board(flops_per_s=75e9, busy_w=13.8, idle_w=2.8, memory_bytes=8e9),
    "tx2": Board(flops_per_s=24e9, busy_w=7.5, idle_w=2.0, memory_bytes=8e9),  # on its CPU
    "orin": Board(flops_per_s=75e9, busy_w=10.0, idle_w=5.0, memory_bytes=8e9),  # likewise
    "zero2": Board(flops_per_s=9e9, busy_w=3.7, idle_w=1.2, memory_bytes=0.44e9, light=True),
}


def profile_of(board: str, gflops: float | None = None) -> Board:
    """At a stated or measured speed, if there is one."""
    return replace(BOARDS[board], flops_per_s=gflops * 1e9) if gflops else BOARDS[board]
