"""Bodies of the built-in networks: for 32 x 32 colour images, and for [columns, length] numbers."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional


class StaticNorm(nn.Module):
    """Training uses each batch's own statistics and records none. Scoring uses those last measured."""

    mean: Tensor
    variance: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("variance", torch.ones(channels))
        self.learning = self.measuring = False

    def forward(self, values: Tensor) -> Tensor:
        if self.learning:
            return functional.batch_norm(values, None, None, self.weight, self.bias, training=True)
        measured = self.mean, self.variance
        return functional.batch_norm(values, *measured, self.weight, self.bias, self.measuring, momentum=1.0)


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


IMAGE_BODIES: dict[str, Callable[[], nn.Module]] = {
    "lenet": lenet,
    "wrn-28-2": partial(wide_resnet_28, 2),
    "wrn-28-8": partial(wide_resnet_28, 8),
}


def _mlp(columns: int, length: int) -> nn.Module:
    first = nn.Linear(columns * length, 128)
    return nn.Sequential(nn.Flatten(), first, nn.ReLU(), nn.Linear(128, 64), nn.ReLU())


def _cnn1d(columns: int, length: int) -> nn.Module:
    """Two strided convolutions and a mean over time."""
    layers: list[nn.Module] = []
    for inputs, outputs in [(columns, 16), (16, 32)]:
        convolution = nn.Conv1d(inputs, outputs, 7, stride=2, padding=3, bias=False)
        layers += [convolution, StaticNorm(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten())


NUMBER_BODIES: dict[str, Callable[[int, int], nn.Module]] = {
    "linear": lambda *_: nn.Flatten(),
    "mlp": _mlp,
    "cnn1d": _cnn1d,
}
