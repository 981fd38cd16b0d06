"""Every key of a recipe, with its type, default and meaning."""

import re
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from fewfed.common.portable.template import Template
from fewfed.common.rules import all_checked, checked

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, Field(gt=0, le=1)]
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Names = Annotated[list[str], OneOrMore, Field(min_length=1)]
Files = str | Annotated[list[str], Field(min_length=1)]
KeepRule = Annotated[str, AfterValidator(partial(checked, "keep"))]
LabelRule = Annotated[str, AfterValidator(partial(checked, "label"))]
Loss = Annotated[str, AfterValidator(partial(checked, "loss"))]
MergeRule = Annotated[str, AfterValidator(partial(checked, "merge"))]
BoardName = Literal["pi4", "pi5", "tx2", "orin", "zero2"]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Delta = Annotated[float, Field(ge=1e-12, le=0.01)]
Kind = Literal["text", "image", "numbers"]
Backend = Literal["auto", "torch", "onnx"]
View = Literal["none", "weak", "strong"]
Stages = Annotated[list[str], Field(min_length=1), AfterValidator(partial(all_checked, "stage"))]

MOST_CLASSES = 1000
CLOSED_FORM = ("kernel", "summary")  # fixed features in numpy, for the moment head
NETWORKS: dict[str, Kind] = {  # built in
    **dict.fromkeys(["lenet", "wrn-28-2", "wrn-28-8"], "image"),
    **dict.fromkeys(["linear", "mlp", "cnn1d", *CLOSED_FORM], "numbers"),
}
EVERY_COLUMN = "*"
_BY_GRADIENTS = {"gold", "pseudo", "alternate", "stream", "levels"}  # the stages that are nothing without


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, use_attribute_docstrings=True)


class Window(Section):
    length: Annotated[int, Field(ge=2)]
    """Readings in a window. It sets `task.length`."""
    step: Count | None = None
    """Readings from one predicted window to the next. Default: `length`. Those that train never overlap."""
    time: Annotated[list[str], OneOrMore] = []
    """The column of times, or those of a date and a time of day. Default: rows are taken in their order."""
    unit: Literal["s", "ms", "us", "ns"] = "s"
    """Of times that are numbers."""
    day_first: bool = True
    """Whether `03/04/2025` is in April."""
    interval_s: Positive | None = None
    """The mean time between readings. A log at another rate is refused."""
    gap_s: Positive | None = None
    """No window spans a longer wait than this. Default: any."""
    by: Annotated[list[str], OneOrMore] = []
    """The columns that name a reading's recording or device."""


class Task(Section):
    template: str | None = None
    """The prompt: `{mask}` once; any other name in braces is a column."""
    inputs: Names | None = None
    """The columns that a model with no template reads. Default: `"*"`, those that `init` would take."""
    kind: Kind | None = None
    """What those columns hold. Default: as the model or the cells suggest."""
    label_column: str = "label"
    """An empty cell means unlabelled."""
    unlabelled: list[str] = []
    """Other labels that mean unlabelled, such as `"NA"` or `"-1"`. Default: as the data shows."""
    labels: dict[str, Names] = {}
    """Each class's name, and its label words or descriptions. Default: the labels in the data."""
    renamed: dict[str, str] = {}
    """Former names of classes, as `old = "new"`. A label spelt the old way counts as the new class."""
    range: Annotated[list[Annotated[float, Field(allow_inf_nan=False)]], Field(max_length=2)] = []
    """`[lowest, highest]` makes the label a number to predict, in place of a class."""
    prompt: bool = True
    """False reads the template's columns with a new classification head."""
    names: bool | None = None
    """Whether the moment head starts from what the classes are called. Default: if no text model is named."""
    max_length: Annotated[int, Field(ge=8)] = 256
    """Tokens per example. The end of the longest column is cut, never the template."""
    flip: bool = True
    """Whether views may mirror an image. Set it to false for digits and letters."""
    length: Count | None = None
    """Values in each cell of a series. Default: as in the data."""
    window: Window | None = None
    """Cuts a [raw log](data.md#raw-logs), with one reading a row, into series."""
    categories: dict[str, Names] = {}
    """The inputs that hold one of a few words, each with its words. Any other word counts as missing."""
    scale: Literal["standard", "log", "none"] = "standard"
    """Of numbers: to mean 0 and spread 1 over all devices; that after a signed logarithm; or none."""

    @model_validator(mode="before")
    @classmethod
    def _windows_are_series(cls, keys: Any) -> Any:
        window = keys.get("window") if isinstance(keys, dict) else None
        length = window.get("length") if isinstance(window, dict) else getattr(window, "length", None)
        return {**keys, "kind": "numbers", "length": length} if isinstance(length, int) else keys

    @model_validator(mode="after")
    def _reads_something(self) -> Self:
        if self.window and EVERY_COLUMN in self.columns:
            raise ValueError("task.window needs the columns of readings; name them in task.inputs")
        if self.label_column.casefold() in map(str.casefold, self.columns):
            raise ValueError(f"the model would read the label column {self.label_column!r}; leave it out")
        if self.kind not in (None, "text") and self.template is not None:
            raise ValueError(f"only text takes a template; for {self.kind}, name the columns in task.inputs")
        if self.kind == "image" and len(self.columns) > 1:
            raise ValueError('an image model reads one column; give only that one, as in inputs = ["image"]')
        if self.range and (len(self.range) < 2 or self.range[0] >= self.range[1]):
            raise ValueError("give the range as the lowest and highest label, such as range = [0, 5]")
        if self.labels and (lost := sorted(set(self.renamed.values()) - set(self.labels))):
            remedy = "add it to task.labels"
            raise ValueError(f"task.renamed leads to {lost[0]!r}, which is not a class; {remedy}")
        if self.range and (self.labels or self.prompted):
            raise ValueError("a number has no label words; remove task.labels, and set task.prompt = false")
        if self.names and (self.kind not in (None, "text") or self.range):
            raise ValueError("only classes of text have names that a model can read; remove task.names")
        if both := set(map(str.casefold, self.unlabelled)) & set(map(str.casefold, self.labels)):
            raise ValueError(f"{min(both)!r} is in both task.labels and task.unlabelled; keep it in one")
        if self.categories and self.kind not in (None, "numbers"):
            raise ValueError("only a model of numbers reads categories; remove task.categories")
        if EVERY_COLUMN not in self.columns and (lost := sorted(set(self.categories) - set(self.columns))):
            raise ValueError(f"task.categories has {lost[0]!r}, which is no input; add it to task.inputs")
        return self

    @property
    def described(self) -> bool:
        """Whether words tell most classes apart, as digits and single letters do not."""
        phrases = (" ".join(each).casefold() for each in self.labels.values())
        words = {tuple(re.findall(r"[a-z]{2,}|[^\x00-\x7f]", each)) for each in phrases}
        return 2 * len(words - {()}) > len(self.labels) or not self.labels

    @property
    def prompted(self) -> bool:
        return self.prompt and self.template is not None

    @property
    def columns(self) -> list[str]:
        if self.template is None:
            return self.inputs or [EVERY_COLUMN]
        return Template.parse(self.template).columns

    @property
    def shape(self) -> dict[str, Any]:
        """What decides how an example is stored."""
        kind = "regression" if self.range else "classification"
        held = [self.kind, *sorted(self.categories)] if self.categories else self.kind or "text"
        return {"columns": self.columns, "kind": held, "length": self.length, "answers": kind}

    @property
    def classes(self) -> list[str]:
        return list(self.labels)

    @property
    def outputs(self) -> int:
        return 1 if self.range else len(self.labels)

    def target(self, label: str | None) -> float:
        """What the model should give for a stored label: its class's position, or a number from -1 to 1."""
        if not self.range:
            return self.classes.index(str(label))
        return 2 * (float(str(label)) - self.range[0]) / (self.range[1] - self.range[0]) - 1

    def number(self, output: float) -> float:
        """The inverse of `target`, kept within the range."""
        return self.range[0] + (min(1, max(-1, output)) + 1) / 2 * (self.range[1] - self.range[0])


class Data(Section):
    train: Files | None = None
    """A [file, folder or Hub data set](data.md#files), or a list of them."""
    test: Files | None = None
    """Likewise. Held by the server, and only ever reported."""
    test_rows: Count | None = None
    """A seeded sample of `test`."""
    test_every: Whole | None = None
    """Score `test` every so many rounds; 0: only as a stage ends. Default: within a third of the time."""
    server: Files | None = None
    """Likewise. Labelled rows that the server holds."""
    encoding: str = "utf-8"
    """Of the text files."""


class Split(Section):
    devices: Count | None = None
    """Emulated devices that `train` is dealt out to. Default: 1, or as many as `by` gives."""
    rows: Count | None = None
    """A seeded sample of `train`."""
    labels: Whole | None = None
    """Gold labels in the whole federation. Default: those that the file has."""
    labels_at: Literal["devices", "server"] = "devices"
    """Who holds the gold labels."""
    balanced: bool = False
    """Equally many gold labels per class."""
    pick: Literal["random", "centres", "entropy"] = "random"
    """Which rows get them: any, or those that `fewfed suggest` would name before training."""
    class_skew: Positive | None = None
    """Dirichlet concentration of each device's class mix. Default: IID."""
    label_skew: Positive | None = None
    """Dirichlet concentration of who holds the labels: 100 is even, 0.001 nearly one device."""
    by: str | None = None
    """One device per value of this column."""
    board: Annotated[list[BoardName], OneOrMore, Field(min_length=1)] | None = None
    """The boards to emulate; a list is dealt out in turn. Default: unthrottled, and costed as a `pi4`."""
    gflops: Annotated[list[Positive], OneOrMore] = []
    """Their speeds, likewise, in place of the profiles'. `fewfed doctor` measures a board's."""

    @model_validator(mode="after")
    def _deals_one_way(self) -> Self:
        if self.by and (self.class_skew or self.label_skew):
            raise ValueError("`by` decides which device holds each row; remove class_skew and label_skew")
        if self.gflops and not self.board:
            raise ValueError('a speed belongs to a board; set split.board, such as "pi4"')
        if self.balanced and self.labels is None:
            raise ValueError("`balanced` needs the number of gold labels; set split.labels")
        if self.pick != "random" and (self.balanced or self.labels is None):
            raise ValueError(
                "`pick` chooses split.labels rows without seeing labels; set that, and not balanced"
            )
        return self


class Round(Section):
    devices: Count | None = None
    """Sampled for training in each round. Default: 32 in the gold stage, 6 over levels, else 5."""
    deadline_s: Positive = 3600
    """The longest wait for the replies to one exchange. A device that would miss it does less work."""
    extra: Whole = 0
    """Devices sampled beyond `devices`. The round ends once `devices` of them have answered."""
    quorum: Count | Share | None = None
    """Sound updates, as a number or a share of `devices`, without which a round changes nothing."""
    gold_rounds: Whole = 6
    """Caps the gold stage where another stage follows it."""


class Keep(Section):
    rule: KeepRule = "all"
    """Which examples a device considers or, from a stream, stores."""
    share: Share = 0.2
    """Of the pool, that the filter keeps."""
    minimum: Count = 200
    """Texts that a device keeps however small that share is."""
    neighbours: Count = 150
    """That each text votes for; at most a quarter of the pool."""
    encoder: str | None = None
    """A sentence encoder for the filter. Default: the frozen layers' cached output."""
    gradient: Literal["estimate", "head", "exact"] = "estimate"
    """What `valuable` uses: ODE-Est, ODE-Simplified, or ODE-Exact, a bound that only emulation has."""
    plan: bool = False
    """Whether the server gives each device a quota of storage per class."""
    holders: Count = 5
    """Devices that the plan first finds for each class."""
    classes: Count = 10
    """The most that the plan gives one device."""
    weights: Literal["equal", "class", "velocity"] = "equal"
    """Of stored examples: equal; the plan's, as published; or by the arrivals that each stands for."""


class Stream(Section):
    capacity: Count | None = None
    """Examples that a device may store."""
    period: Count | None = None
    """Rounds in which an emulated device's share arrives once. Default: the run's, or 12 with `heads`."""
    order: Literal["shuffled", "file", "class"] = "shuffled"
    """Of those arrivals. `class` makes each stream drift through its classes."""


class Label(Section):
    rule: LabelRule = "none"
    """Which examples get pseudo labels."""
    threshold: Share = 0.95
    """The confidence that `fixed-threshold` asks for, and above which the sharpness loss applies."""
    count: Count = 100
    """Pseudo labels per device, where there is no pace."""
    pace: Annotated[list[Count], Field(max_length=3)] = []
    """`[f, n, k]`: every `f` rounds, `n` devices label `k` percent more of their pools. `[]`: none."""
    most_percent: Annotated[int, Field(ge=1, le=100)] = 100
    """Where the pace stops growing."""
    search: Literal["none", "auto", "quick", "published"] = "none"
    """For a better pace. `auto`: the quick search, in runs of 60 rounds or more."""
    centred: bool = False
    """Before each labelling, centre the logits and add nearness to the classes' mean features."""
    gold_weight: Positive = 1
    """Of a gold example, where a pseudo-labelled one weighs 1."""

    @model_validator(mode="after")
    def _pace_is_whole(self) -> Self:
        if len(self.pace) not in (0, 3) or (self.search in ("quick", "published") and not self.pace):
            raise ValueError("give the pace as three numbers, such as pace = [1, 5, 15]")
        if self.search in ("quick", "published") and self.rule == "none":
            raise ValueError('there is no pace to search without pseudo labels; set rule = "balanced"')
        return self


class Tune(Section):
    rule: Literal["all", "bias", "plan", "lora", "head"] = "bias"
    """Which parameters move."""
    layers: Count | Literal["all"] = "all"
    """How many layers, from the top. The rest are frozen and cached."""
    most_layers: Count | Literal["all"] | None = None
    """How many a prompted `fes` tunes if held-out labels show that `layers` are too few. Default: no more."""
    full_layers: Whole = 0
    """Under `plan`: how many of those, from the top, train every weight. The others train biases."""
    rank: Count = 8
    """Of LoRA's matrices."""
    depth: Count | None = None
    """A text encoder's layers that are loaded at all, from the bottom. Default: all. `[levels]` sets it."""

    @model_validator(mode="after")
    def _full_layers_are_planned(self) -> Self:
        too_many = self.layers != "all" and self.full_layers > self.layers
        if self.full_layers and (self.rule != "plan" or too_many):
            raise ValueError('full_layers needs rule = "plan", and at least as many layers')
        return self

    def at(self, depth: int | None) -> Self:
        return self.model_copy(update={"depth": depth})

    def deepened(self) -> Self:
        return self.model_copy(update={"layers": self.most_layers or self.layers, "most_layers": None})


class Update(Section):
    loss: Loss = "plain"
    """What local training minimises."""
    delta: Literal["last", "posterior"] = "last"
    """What a device sends: its last weights, or FedPA's correction by its local posterior."""
    burn_in_rounds: Whole = 0
    """Before the posterior is used."""
    burn_in_epochs: Whole = 1
    """Of each round, that give no sample of the posterior. Every later epoch gives one."""
    shrinkage: Amount = 0.1
    """How far the samples' covariance is trusted. 0: the delta is to their mean."""
    shrinkage_unit: Literal["spread", "absolute"] = "spread"
    """`spread`: the samples' own, whatever the weights' scale. `absolute`: the paper's rho."""
    shots: Count = 5
    """The most support examples per class in a batch of `maml` or `protonet`. The rest are its query."""
    inner_steps: Count = 1
    """Of MAML, on the support."""
    inner_rate: Positive = 0.1
    """Of those steps."""
    second_order: bool = True
    """Whether MAML differentiates through them."""
    radius: Amount = 0.1
    """Of the sharpness loss's perturbation: the paper's rho."""
    pull: Amount = 1e-4
    """Of FedMatch's penalty on the gap between the server's and the devices' halves of the weights."""
    view: View = "none"
    """Of examples in training with pseudo labels. Any but `none` labels them from a weak view."""
    gold_view: View = "none"
    """Of examples in training on gold labels alone."""
    optimiser: Literal["adamw", "sgd"] = "adamw"
    """On a device. AdamW starts afresh each round; SGD has Nesterov momentum."""
    rate: Positive | None = None
    """Default: SGD 0.03; AdamW 2e-3 on biases, 1e-3 on LoRA and new layers, 2e-5 on other weights."""
    schedule: Literal["linear", "constant", "cosine"] = "linear"
    """Of the rate. `linear` falls to zero within each round, `cosine` over the stage's rounds."""
    momentum: Fraction = 0.9
    """Of SGD."""
    keep_momentum: bool = False
    """Whether a device carries SGD's momentum from one of its rounds to the next."""
    decay: Amount | None = None
    """Weight decay, of matrices only. Default: 0.01 for AdamW, 5e-4 for SGD."""
    clip: Amount = 1.0
    """The largest norm of a gradient. 0: any."""
    batch: Count = 4
    """Examples per step."""
    gold_batch: Count | None = None
    """The same, in training on gold labels alone. Default: `batch`."""
    epochs: Count = 1
    """Passes over a device's labelled examples in a round."""
    gold_epochs: Count = 2
    """The same, in training on gold labels alone."""


class Merge(Section):
    rule: MergeRule = "mean"
    """How updates are combined. `median` and `trimmed`, which cuts a fifth from each end, ignore shares."""
    weights: Literal["count", "uniform", "status"] = "count"
    """Each update's share: by its number of examples, equal, or by how unsure the model was on its device."""
    optimiser: Literal["sgd", "adam", "adagrad"] = "sgd"
    """The server's, which takes the combined update for a gradient."""
    rate: Positive = 1.0
    """Of its step. For Adam and Adagrad the default is 0.01."""
    momentum: Fraction = 0.0
    """Of SGD."""

    @model_validator(mode="before")
    @classmethod
    def _rate_suits_the_optimiser(cls, keys: Any) -> Any:
        adaptive = isinstance(keys, dict) and keys.get("optimiser", "sgd") != "sgd"
        return {"rate": 0.01, **keys} if adaptive else keys

    @model_validator(mode="after")
    def _momentum_is_sgds(self) -> Self:
        if self.momentum and self.optimiser != "sgd":
            raise ValueError(f"{self.optimiser} has no momentum to set; give merge.momentum = 0")
        return self


class Levels(Section):
    depths: list[Count] = []
    """The encoder's layers in each level's model, deepest first."""
    ratios: list[Count] = []
    """Of the devices at each level, the strongest deepest. Default: each gets the deepest that fits it."""
    example_s: Positive = 0.5
    """With no ratios: the longest that a device may need to train on a text of 64 tokens."""
    rule: Literal["life", "inclusive", "small", "large", "exclusive"] = "life"
    """How levels learn from each other; or one model, for all devices or for the deepest level's alone."""
    share: Annotated[float, Field(ge=0, le=1)] = 0.3
    """LIFE's p: of its labels, on which a leader fine-tunes the level below."""
    period: Whole = 3
    """LIFE's T: rounds between layer-wise aggregations. 0: never."""
    order: Literal["down", "up"] = "down"
    """In which neighbouring levels are paired."""
    group: Count = 4
    """A round's devices under one leader."""
    distillation: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The teacher's weight in a leader's loss; the labels have the rest."""
    temperature: Positive = 2.0
    """Of that distillation."""
    relay: Whole = 8
    """The most leaders of each level that teach the shallowest in turn, after the last round. 0: none."""
    variants: Annotated[int, Field(ge=0, le=100)] = 2
    """Per example in that relay: texts with words replaced at random, which only the teacher labels."""
    momentum: Fraction = 0.2
    """InclusiveFL's beta: the share of a top layer's update that comes from the level above."""

    @model_validator(mode="after")
    def _has_an_order(self) -> Self:
        if self.depths != sorted(set(self.depths), reverse=True):
            raise ValueError("give each depth once, deepest first, such as depths = [12, 8, 4]")
        if self.ratios and len(self.ratios) != len(self.depths):
            raise ValueError("give a ratio for each depth, such as ratios = [1, 6, 19]")
        return self

    @property
    def trained(self) -> list[int]:
        """The depths that have a model."""
        one = {"small": self.depths[-1:], "large": self.depths[:1], "exclusive": self.depths[:1]}
        return one.get(self.rule, self.depths)


class Personal(Section):
    on_devices: bool = False
    """Whether each device ends the run by adapting the model to its own gold labels, and keeps the result."""
    shots: Whole = 0
    """Labels per class with which each unseen owner in `data.test` adapts the model. 0: no such test."""
    epochs: Count = 10
    """Passes over an owner's labels."""
    rate: Positive | None = None
    """Of AdamW in them, but for `maml`. Default: the owner's labels choose [how to adapt](personal.md)."""


class Stop(Section):
    patience: Whole = 0
    """End the last stage after so many rounds with no gain on held-out gold labels. 0: never."""


class Budget(Section):
    time_s: Positive | None = None
    """Ends the run: modelled time if `split.board` is set, else elapsed time."""
    energy_j: Positive | None = None
    """Ends the run: summed over devices."""
    memory_bytes: Annotated[Count, Field(strict=False)] | None = None
    """Of a worker. `plan` tunes fewer layers to fit; a run that cannot fit is refused."""


class Cache(Section):
    folder: str | None = None
    """A cache that runs share and that outlives them. Default: one per device."""
    limit_bytes: Whole = 2_000_000_000
    """Of each cache. What does not fit is computed again."""
    keep: bool = True
    """Whether a finished run keeps its emulated devices' caches, for `--from`."""


class Privacy(Section):
    masking: bool = True
    """Devices mask their sums and updates, so the server reads only totals. See [privacy](privacy.md)."""
    epsilon: Annotated[float, Field(ge=0.1, le=1000)] | None = None
    """What the run may spend of [differential privacy](differential-privacy.md). Default: no noise."""
    delta: Delta = 1e-6
    """The chance that goes with `epsilon`. Keep it well below one over the number of examples."""
    min_pod: Annotated[int, Field(ge=3)] = 3
    """With `epsilon`: the devices that share the noise. Larger pods add less, and sit out more often."""


class Publish(Section):
    held_out: Fraction = 0.2
    """On a fleet: the share of gold labels that no run fits, on which a model must earn its place."""


class Recipe(Section):
    method: str = "auto"
    """The preset that every other key overrides."""
    stages: Stages
    """What runs, in order. Set by the preset."""
    model: str | Annotated[list[str], Field(min_length=1)] = ""
    """A Hub name, folder or [built-in network](data.md#models); a list is an ensemble. Default: by task."""
    backend: Backend | list[Backend] = "auto"
    """What runs the model, or each member. `onnx` is [the light path](light.md), which explains `auto`."""
    revision: str | None = None
    """The commit, tag or branch of a Hub `model`. Default: the copy that this machine has, or the newest."""
    seed: int = 0
    """Of the split and of all training."""
    rounds: Whole = 10
    """Caps the last training stage; 0 skips it."""
    threads: Count | None = None
    """Per worker. Default: its machine's cores, up to 4."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of devices' matrix products. `auto`: bf16 where the processor has it in hardware; on `onnx`, int8."""
    task: Task = Task()
    data: Data = Data()
    split: Split = Split()
    round: Round = Round()
    stream: Stream = Stream()
    keep: Keep = Keep()
    label: Label = Label()
    tune: Tune = Tune()
    update: Update = Update()
    merge: Merge = Merge()
    levels: Levels = Levels()
    personal: Personal = Personal()
    stop: Stop = Stop()
    budget: Budget = Budget()
    cache: Cache = Cache()
    privacy: Privacy = Privacy()
    publish: Publish = Publish()

    @property
    def models(self) -> list[str]:
        return [self.model] if isinstance(self.model, str) else self.model

    @property
    def backends(self) -> list[Backend]:
        """One for each of `models`. What onnx cannot do goes to torch, so that any other key can change."""
        if self.needs_gradients or self.precision == "bf16" or self.models[0] in NETWORKS:
            return ["torch"] * len(self.models)
        return [self.backend] * len(self.models) if isinstance(self.backend, str) else self.backend

    @property
    def needs_gradients(self) -> bool:
        blank = self.stages == ["gold"] and not self.rounds  # as `suggest` needs before there are labels
        return bool(_BY_GRADIENTS.intersection(self.stages)) and not blank

    @property
    def may_deepen(self) -> bool:
        return bool(self.tune.most_layers) and self.task.prompted and "opening" in self.stages

    @property
    def frozen(self) -> bool:
        """Whether its model cannot be tuned."""
        return len(self.models) > 1 or "onnx" in self.backends or bool(self.privacy.epsilon)

    @property
    def needs_labels(self) -> bool:
        """A prompt can teach itself, in a method that reads the unlabelled examples. So can names."""
        teaches_itself = self.task.prompted and self.stages != ["gold"] and "levels" not in self.stages
        teaches_itself |= bool(self.task.names) and self.task.described and "moments" in self.stages
        return bool(self.rounds or {"moments", "heads"} & set(self.stages)) and not teaches_itself

    def changed(self, **keys: Any) -> Self:
        return self.model_copy(update=keys)
