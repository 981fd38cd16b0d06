"""FedFSL and its bias-only form, written with Flower's FedAvg and stock transformers alone.

    python benchmarks/stock_baseline.py FOLDER --tune bias|all --out DIR

FOLDER/federation.json holds `model`, `seed`, `template`, `labels` (class -> words), `max_length`, `devices`
(name -> rows, `label` null when unlabelled) and `test` (rows). DIR gets a line of rounds.jsonl per round and
summary.json at the end. The same command resumes a stopped run.

One process plays the server and every device, so `peak_rss_bytes` includes the round's replies as well as one
device's work. That is a few megabytes for biases, but several copies of the model with `--tune all`.
"""

import argparse
import json
import os
import random
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")  # read when flwr is imported

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity
from transformers import AutoModelForMaskedLM, AutoTokenizer, get_linear_schedule_with_warmup

# Chosen on AG News with roberta-base and 64 labels: one seed, scored on 250 rows of the train split, so gaps
# under about 3 points are noise. Accuracy in percent:
#   bias rate, after 6 gold rounds       1e-3: 84.4   3e-3: 84.0   1e-2: 41.2
#   full rate, after 3 gold rounds       1e-5: 74.4   3e-5: 82.8
#   gold rounds, biases at 1e-3          6: 84.4      12: 85.6
#   pseudo labels, one round after 12    15: 74.0     100 (the whole pool of about 47): 86.4
RATES = {"bias": 1e-3, "all": 3e-5}
GOLD_ROUNDS = 12
PSEUDO_LABELS = 100

DEVICES_PER_ROUND = 5
TRAIN_BATCH = 4
SCORE_BATCH = 8  # small, because the stock head returns the whole vocabulary at every position
SUMMED_COSTS = ("device_cpu_s", "bytes_up", "bytes_down", "flops", "slowest_device_flops")

Row = dict[str, Any]
Tokens = list[int]


class PromptClassifier:
    """A masked language model that scores each class by its words' mean logit at the mask."""

    def __init__(self, federation: dict[str, Any], tune: str) -> None:
        self.template, self.max_length = federation["template"], federation["max_length"]
        self.tokenizer = AutoTokenizer.from_pretrained(federation["model"])
        self.model = AutoModelForMaskedLM.from_pretrained(federation["model"], dtype=torch.float32)
        self.classes = list(federation["labels"])
        self.word_ids = [[self.word_id(word) for word in words] for words in federation["labels"].values()]
        self.trains_weights = tune == "all"
        for name, tensor in self.model.named_parameters():
            tensor.requires_grad = self.trains_weights or (name.endswith("bias") and "embeddings" not in name)
        self.trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.flops = 0

    def word_id(self, word: str) -> int:
        spelling = f" {word}" if " {mask}" in self.template else word
        tokens = self.tokenizer.encode(spelling, add_special_tokens=False)
        if len(tokens) != 1:
            raise ValueError(f"The label word {spelling!r} is {len(tokens)} tokens. Choose a one-token word.")
        return tokens[0]

    def encode(self, row: Row) -> Tokens:
        """Fill the template, trimming the longest column until it fits, so that the mask survives."""
        mask = self.tokenizer.mask_token
        columns = [name for name in re.findall(r"{(\w+)}", self.template) if name != "mask"]
        texts = {name: row[name].replace(mask, "") for name in columns}
        while True:
            tokens = self.tokenizer.encode(self.template.format(mask=mask, **texts), verbose=False)
            if len(tokens) <= self.max_length:
                return tokens
            longest = max(texts, key=lambda name: len(texts[name]))
            if not texts[longest]:
                raise ValueError(f"The template alone exceeds max_length={self.max_length}. Raise it.")
            texts[longest] = texts[longest][: self.max_length - len(tokens)]

    def load(self, arrays: ArrayRecord) -> None:
        self.model.load_state_dict(arrays.to_torch_state_dict(), strict=False)

    def count_flops(self, texts: int, padded_length: int) -> int:
        """Estimate one batch's matrix products, with the backward pass when training."""
        config = self.model.config
        width, layers = config.hidden_size, config.num_hidden_layers
        linear = layers * width * (4 * width + 2 * config.intermediate_size)
        linear += width * (width + config.vocab_size)
        per_position = linear + layers * 2 * padded_length * width
        if self.model.training:
            per_position = 2 * per_position + (linear if self.trains_weights else 0)
        return 2 * texts * padded_length * per_position

    def logits(self, prompts: list[Tokens], mask_only: bool = False) -> torch.Tensor:
        """Return class logits, [prompts, classes]. `mask_only` is a shortcut for the server alone."""
        batch = self.tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        at_mask = batch["input_ids"] == self.tokenizer.mask_token_id
        if mask_only:

            def keep_masks(module: torch.nn.Module, inputs: Any, output: Any) -> None:
                output.last_hidden_state = output.last_hidden_state[at_mask]

            with self.model.base_model.register_forward_hook(keep_masks):
                words = self.model(**batch).logits
        else:
            words = self.model(**batch).logits[at_mask]
            self.flops += self.count_flops(*at_mask.shape)
        return torch.stack([words[:, ids].float().mean(dim=1) for ids in self.word_ids], dim=1)

    @torch.no_grad()
    def predict(self, prompts: list[Tokens], mask_only: bool = False) -> torch.Tensor:
        """Return class probabilities, [prompts, classes], batching by length to save padding."""
        self.model.eval()
        probabilities = torch.empty(len(prompts), len(self.classes))
        for batch in torch.tensor([len(tokens) for tokens in prompts]).argsort().split(SCORE_BATCH):
            probabilities[batch] = self.logits([prompts[i] for i in batch], mask_only).softmax(dim=1)
        return probabilities

    def train_epoch(self, prompts: list[Tokens], labels: list[int], rate: float) -> None:
        self.model.train()
        matrices = [p for p in self.trained.values() if p.ndim > 1]
        vectors = [p for p in self.trained.values() if p.ndim == 1]
        groups = [{"params": matrices, "weight_decay": 0.01}, {"params": vectors, "weight_decay": 0.0}]
        optimizer = torch.optim.AdamW(groups, lr=rate, fused=True)
        batches = torch.randperm(len(prompts)).split(TRAIN_BATCH)
        schedule = get_linear_schedule_with_warmup(optimizer, 0, len(batches))
        for batch in batches:
            logits = self.logits([prompts[i] for i in batch])
            torch.nn.functional.cross_entropy(logits, torch.tensor(labels)[batch]).backward()
            torch.nn.utils.clip_grad_norm_(self.trained.values(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

    def accuracy(self, rows: list[Row]) -> float:
        guesses = self.predict([self.encode(row) for row in rows], mask_only=True).argmax(dim=1)
        return sum(self.classes[i] == row["label"] for i, row in zip(guesses, rows, strict=True)) / len(rows)


def build_client_app(classifier: PromptClassifier, devices: list[list[Row]]) -> ClientApp:
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        started_s, classifier.flops = time.process_time(), 0
        config: Any = message.content["config"]
        classifier.load(message.content.array_records["arrays"])
        rows = devices[context.node_id]
        prompts = [classifier.encode(row) for row in rows if row["label"] is not None]
        labels = [classifier.classes.index(row["label"]) for row in rows if row["label"] is not None]
        if config["stage"] == "pseudo" and len(prompts) < len(rows):
            pool = [classifier.encode(row) for row in rows if row["label"] is None]
            confidence, guesses = classifier.predict(pool).max(dim=1)
            kept = confidence.argsort(descending=True)[: config["pseudo-labels"]]
            prompts += [pool[i] for i in kept]
            labels += guesses[kept].tolist()
        classifier.train_epoch(prompts, labels, config["rate"])
        arrays = ArrayRecord(classifier.trained)
        metrics = MetricRecord({"num-examples": len(prompts), "flops": classifier.flops})
        metrics["cpu-s"] = time.process_time() - started_s
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    return app


class InProcessGrid(Grid):
    """Calls the ClientApp directly, one device after another, and adds up one round's costs."""

    def __init__(self, app: ClientApp, node_ids: list[int]) -> None:
        self.app, self.node_ids = app, node_ids
        self.costs: dict[str, Any] = dict.fromkeys(SUMMED_COSTS, 0)
        # Flower's runtime would set these, and a Message cannot be built without them.
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1

    def get_node_ids(self) -> list[int]:
        return self.node_ids

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        return [self.deliver(message) for message in messages]

    def deliver(self, message: Message) -> Message:
        reply = self.app(message, Context(1, message.metadata.dst_node_id, {}, RecordDict(), {}))
        metrics = reply.content["metrics"]
        self.costs["device_cpu_s"] += metrics["cpu-s"]
        self.costs["bytes_up"] += reply.content["arrays"].count_bytes()
        self.costs["bytes_down"] += message.content["arrays"].count_bytes()
        self.costs["flops"] += metrics["flops"]
        self.costs["slowest_device_flops"] = max(self.costs["slowest_device_flops"], metrics["flops"])
        return reply

    def unused(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("FedAvg needs only get_node_ids and send_and_receive.")

    set_run = create_message = get_nodes = push_messages = pull_messages = unused
    run = property(unused)


def peak_rss_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def resume(path: Path, settings: Row, stages: list[str], classifier: PromptClassifier) -> list[Row]:
    """Load the checkpoint, if there is one, and return its rounds."""
    if not path.exists():
        return []
    saved = torch.load(path)
    history = saved["history"]
    if saved["settings"] != settings or [line["stage"] for line in history] != stages[: len(history)]:
        raise SystemExit(f"{path} has another schedule or settings: {saved['settings']}. Choose a new --out.")
    classifier.model.load_state_dict(saved["tensors"], strict=False)
    return history


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds federation.json")
    parser.add_argument("--tune", choices=list(RATES), required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rate", type=float, help=f"learning rate; by default {RATES}")
    parser.add_argument("--gold-rounds", type=int, default=GOLD_ROUNDS, help="rounds on gold labels alone")
    parser.add_argument("--rounds", type=int, default=8, help="rounds with pseudo labels, after those")
    parser.add_argument("--pseudo-labels", type=int, default=PSEUDO_LABELS, help="most kept by a device")
    parser.add_argument("--evaluate-every", type=int, default=3, help="gold rounds between evaluations")
    parser.add_argument("--threads", type=int, default=1)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    torch.set_num_threads(args.threads)
    federation = json.loads((args.folder / "federation.json").read_text())
    classifier = PromptClassifier(federation, args.tune)
    devices = list(federation["devices"].values())
    app = build_client_app(classifier, devices)
    eligible = {
        "gold": [node for node, rows in enumerate(devices) if any(row["label"] is not None for row in rows)],
        "pseudo": [node for node, rows in enumerate(devices) if rows],
    }
    stages = ["gold"] * args.gold_rounds + ["pseudo"] * args.rounds
    rate = RATES[args.tune] if args.rate is None else args.rate
    settings = {key: federation[key] for key in ("model", "seed")}
    settings |= {"tune": args.tune, "rate": rate, "pseudo-labels": args.pseudo_labels}

    args.out.mkdir(parents=True, exist_ok=True)
    checkpoint, log = args.out / "checkpoint.pt", args.out / "rounds.jsonl"
    history = resume(checkpoint, settings, stages, classifier)
    log.write_text("".join(json.dumps(line) + "\n" for line in history))

    for number, stage in enumerate(stages[len(history) :], start=len(history) + 1):
        random.seed(f"{federation['seed']}/{number}")  # FedAvg samples from the global generator
        torch.manual_seed(random.getrandbits(32))
        grid = InProcessGrid(app, eligible[stage])
        sampled = min(DEVICES_PER_ROUND, len(eligible[stage]))
        # The tiny fraction leaves the count to min_train_nodes; zero would switch training off.
        strategy = FedAvg(1e-9, fraction_evaluate=0.0, min_train_nodes=sampled, min_available_nodes=1)
        config = ConfigRecord({**settings, "stage": stage})
        # One round a call, because `start` cannot resume.
        classifier.load(strategy.start(grid, ArrayRecord(classifier.trained), 1, train_config=config).arrays)

        evaluated = number >= args.gold_rounds or number % args.evaluate_every == 0
        accuracy = classifier.accuracy(federation["test"]) if evaluated else None
        line = {"round": number, "stage": stage, "accuracy": accuracy, **grid.costs}
        history.append(line | {"peak_rss_bytes": peak_rss_bytes()})
        partial = checkpoint.with_suffix(".partial")
        torch.save({"settings": settings, "history": history, "tensors": classifier.trained}, partial)
        partial.replace(checkpoint)
        with log.open("a") as file:
            print(json.dumps(history[-1]), file=file)

    summary = {"accuracy": history[-1]["accuracy"], "rate": rate, "rounds": len(history)}
    summary |= {cost: sum(line[cost] for line in history) for cost in SUMMED_COSTS}
    summary["peak_rss_bytes"] = max(line["peak_rss_bytes"] for line in history)
    (args.out / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")


if __name__ == "__main__":
    main()
