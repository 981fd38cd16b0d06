"""An ordinary Flower app under fewfed's strategies. Each node has its own noisy points of three classes."""

from collections.abc import Iterator

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from torch import Tensor, nn
from torch.nn import functional

from fewfed.flower import FedPA, Life, StatusAware, posterior_update

DEPTHS = [3, 2, 1]
server = ServerApp()
client = ClientApp()


class Network(nn.Module):
    def __init__(self, depth: int, arrays: ArrayRecord | None = None) -> None:
        super().__init__()
        self.layers, self.head = nn.ModuleList(nn.Linear(3, 3) for _ in range(depth)), nn.Linear(3, 3)
        if arrays is not None:
            self.load_state_dict(arrays.to_torch_state_dict())

    def forward(self, points: Tensor) -> Tensor:
        for layer in self.layers:
            points = points + layer(points).tanh() / 4
        return self.head(points)


def examples(seed: int) -> tuple[Tensor, Tensor]:
    random = np.random.default_rng(seed)
    labels = random.integers(3, size=120)
    return torch.tensor(np.eye(3)[labels] * 2 + random.normal(0, 0.5, (120, 3))).float(), torch.tensor(labels)


def epoch(model: Network, points: Tensor, targets: Tensor) -> Iterator[list[np.ndarray]]:
    """Yields the weights after each step."""
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.randperm(len(points)).split(10):
        optimiser.zero_grad()
        functional.cross_entropy(model(points[batch]), targets[batch]).backward()
        optimiser.step()
        yield [tensor.numpy() for tensor in model.state_dict().values()]


@client.train()
def train(message: Message, context: Context) -> Message:
    content, (points, targets) = message.content, examples(context.node_id)
    config, received = content.config_records["config"], content.array_records["arrays"]
    model = Network(config.get("level", DEPTHS[0]), received)
    chances = model(points).detach().softmax(dim=1)
    if config["verb"] == "lead":  # LIFE: teach the level below, from labels and from our own model
        count = round(config["share"] * len(points))
        points, targets = points[:count], chances.lerp(functional.one_hot(targets, 3).float(), 0.5)[:count]
        received = content.array_records["student"]
        model = Network(config["student_level"], received)
    # Plain training, except in the rounds in which FedPA asks for its posterior.
    weights = posterior_update(received.to_numpy_ndarrays(), lambda: epoch(model, points, targets), config)
    status = chances.max(dim=1).values.mean().item()  # for StatusAware
    metrics = MetricRecord({"num-examples": len(points), "status": status})
    return Message(RecordDict({"arrays": ArrayRecord(weights), "metrics": metrics}), reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    content, (points, targets) = (
        message.content,
        examples(context.node_id * 7919),
    )  # which it has not trained on
    model = Network(content.config_records["config"].get("level", DEPTHS[0]), content.array_records["arrays"])
    loss = functional.cross_entropy(model(points), targets).item()
    metrics = MetricRecord({"num-examples": len(points), "loss": loss})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    name, rounds = context.run_config["strategy"], context.run_config["rounds"]
    torch.manual_seed(0)
    models = {depth: ArrayRecord(Network(depth).state_dict()) for depth in DEPTHS}
    if name == "life":
        life = Life(models, min_available_nodes=len(DEPTHS))
        arrays = life.start(grid, life.initial_arrays, num_rounds=rounds).arrays
        trained = {depth: Life.level_of(arrays, depth) for depth in DEPTHS}
    else:
        strategy = FedPA(epochs=4) if name == "fedpa" else StatusAware()
        trained = {DEPTHS[0]: strategy.start(grid, models[DEPTHS[0]], num_rounds=rounds).arrays}
    points, labels = examples(0)
    for depth, arrays in trained.items():
        accuracy = (Network(depth, arrays)(points).argmax(dim=1) == labels).float().mean()
        print(f"{name}, depth {depth}: accuracy {accuracy:.2f}")
