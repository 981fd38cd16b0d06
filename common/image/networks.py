"""Bodies of the built-in image networks, for 32 x 32 colour images."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from fewfed.common.models.scratch import StaticNorm


def lenet() -> nn.Module:
    """LeNet-5 with ReLU, and batch norm after pooling, where it costs a quarter."""

    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 5, bias=False), nn.MaxPool2d(2), StaticNorm(outputs), nn.ReLU()]

    dense = [nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()]
    return nn.Sequential(*stage(3, 6), *stage(6, 16), *dense)


class _Residual(nn.Module):
    """A pre-activation block."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first_norm, self.second_norm = StaticNorm(inputs), StaticNorm(outputs)
        self.first = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.second = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if inputs != outputs else None

    def forward(self, maps: Tensor) -> Tensor:
        active = functional.relu(self.first_norm(maps))
        change = self.second(functional.relu(self.second_norm(self.first(active))))
        return change + (self.shortcut(active) if self.shortcut else maps)


def wide_resnet_28(widening: int) -> nn.Module:
    """Zagoruyko and Komodakis (2016): three groups of four blocks."""
    layers: list[nn.Module] = [nn.Conv2d(3, 16, 3, padding=1, bias=False)]
    width = 16
    for outputs, stride in [(16 * widening, 1), (32 * widening, 2), (64 * widening, 2)]:
        layers += [_Residual(width, outputs, stride), *(_Residual(outputs, outputs, 1) for _ in range(3))]
        width = outputs
    body = nn.Sequential(*layers, StaticNorm(width), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    for module in body.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return body


BODIES: dict[str, Callable[[], nn.Module]] = {
    "lenet": lenet,
    "wrn-28-2": partial(wide_resnet_28, 2),
    "wrn-28-8": partial(wide_resnet_28, 8),
}
