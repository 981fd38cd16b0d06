"""Every key of a recipe, with its type, default and meaning."""

import math
import re
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from fewfed.common.portable.template import Template
from fewfed.common.rules import all_checked, checked

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
PositiveOrNone = Annotated[Positive | None, BeforeValidator(lambda each: None if each == math.inf else each)]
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
    """A window has this many readings. It sets `task.length`."""
    step: Count | None = None
    """Predicted windows start this many readings apart, while those that train never overlap. Default:
    `length`."""
    time: Annotated[list[str], OneOrMore] = []
    """This names the column of times, or a date's and a time of day's. Default: rows are taken in their
    order."""
    unit: Literal["s", "ms", "us", "ns"] = "s"
    """Times that are numbers are in this unit."""
    day_first: bool = True
    """If true, `03/04/2025` is in April."""
    interval_s: Positive | None = None
    """This is the mean time between readings. A log at another rate is refused."""
    gap_s: Positive | None = None
    """No window spans a longer wait than this. Default: no limit."""
    by: Annotated[list[str], OneOrMore] = []
    """These columns name a reading's recording or device."""


class Task(Section):
    template: str | None = None
    """The [prompt](data.md#prompts) has `{mask}` once, and any other name in braces is a column."""
    inputs: Names | None = None
    """A model with no template reads these columns. Default: `"*"`, those that `init` would take."""
    kind: Kind | None = None
    """This says what the inputs hold. Default: as the model or the cells suggest."""
    label_column: str = "label"
    """This column holds the labels. An empty cell in it means unlabelled."""
    unlabelled: list[str] = []
    """These marks, such as `"NA"` or `"-1"`, also mean unlabelled. Default: as the data shows."""
    labels: dict[str, Names] = {}
    """This maps each class to its words or descriptions. Default: the labels in the data."""
    renamed: dict[str, str] = {}
    """This gives former names of classes, as `old = "new"`. An old label counts as the new class."""
    range: Annotated[list[Annotated[float, Field(allow_inf_nan=False)]], Field(max_length=2)] = []
    """With `[lowest, highest]`, the label is a number to predict, in place of a class."""
    prompt: bool = True
    """If false, the model reads the template's columns with a new head, and no prompt."""
    names: bool | None = None
    """If true, the default head starts from the classes' names. Default: true if the recipe names no model
    and no template."""
    max_length: Annotated[int, Field(ge=8)] = 256
    """A text is cut to this many tokens, from the end of its longest column. The template is never cut."""
    flip: bool = True
    """If true, training may mirror an image. Set it to false for digits and letters."""
    length: Count | None = None
    """Each cell of a series has this many values. Default: as in the data."""
    window: Window | None = None
    """This table cuts a [raw log](data.md#raw-logs), with one reading a row, into windows."""
    categories: dict[str, Names] = {}
    """This maps each input that holds a few words to those words. Any other word counts as missing."""
    scale: Literal["standard", "log", "none"] = "standard"
    """`standard` scales numbers to mean 0 and spread 1 over all devices. `log` first takes a signed
    logarithm."""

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
    """Emulated devices share this [file, folder or Hub data set](data.md#files), or a list of them."""
    test: Files | None = None
    """The server scores the model on these labelled rows, which never steer it."""
    test_rows: Count | None = None
    """Only a seeded sample of this many test rows is used."""
    test_every: Whole | None = None
    """The test runs every so many rounds or, with 0, only as a stage ends. Default: as often as fits in a
    third of the time."""
    server: Files | None = None
    """The server holds these labelled rows, and trains on them."""
    encoding: str = "utf-8"
    """Text files are read in this encoding."""


class Split(Section):
    devices: Count | None = None
    """`data.train` is dealt out to this many emulated devices. Default: 1, or as many as `by` gives."""
    rows: Count | None = None
    """Only a seeded sample of this many training rows is used."""
    labels: Whole | None = None
    """Only this many rows keep their labels, over all devices. Default: all that have one."""
    labels_at: Literal["devices", "server"] = "devices"
    """This says who holds the labelled rows."""
    balanced: bool = False
    """If true, every class gets equally many labels."""
    pick: Literal["random", "centres", "entropy"] = "random"
    """This chooses the rows that keep labels: at random, or by a rule of `fewfed suggest`."""
    class_skew: Positive | None = None
    """Each device's class mix is drawn with this Dirichlet concentration. Default: no skew."""
    label_skew: Positive | None = None
    """Labels are dealt out with this Dirichlet concentration: 100 is even, and 0.001 gives nearly all to one
    device."""
    by: str | None = None
    """Each value of this column gets a device of its own."""
    board: Annotated[list[BoardName], OneOrMore, Field(min_length=1)] | None = None
    """Devices emulate this board, and a list is dealt out in turn. Default: unthrottled, and costed as a
    `pi4`."""
    gflops: Annotated[list[Positive], OneOrMore] = []
    """These speeds replace those of the boards' profiles. `fewfed doctor` measures a board's."""

    @model_validator(mode="after")
    def _deals_one_way(self) -> Self:
        if self.by and (self.class_skew or self.label_skew):
            raise ValueError("`by` decides which device holds each row; remove class_skew and label_skew")
        if self.gflops and not self.board:
            raise ValueError('a speed belongs to a board; set split.board, such as "pi4"')
        if self.balanced and self.labels is None:
            raise ValueError("`balanced` needs the number of labels; set split.labels")
        if self.pick != "random" and (self.balanced or self.labels is None):
            raise ValueError(
                "`pick` chooses split.labels rows without seeing labels; set that, and not balanced"
            )
        return self


class Round(Section):
    devices: Count | None = None
    """This many devices train in each round, rounded up to whole [pods](privacy.md). Default: 32 on labels
    alone, 6 with levels, and otherwise 5."""
    deadline_s: Positive = 3600
    """The server waits this long for the replies to one exchange. A slow device does less work to meet it."""
    extra: Whole = 0
    """This many more devices are asked, and the round ends once `devices` have answered."""
    quorum: Count | Share | None = None
    """A round changes nothing without this number, or this share of `devices`, of sound updates."""
    gold_rounds: Whole = 6
    """Training on labels alone takes at most this many rounds, where another stage follows it."""


class Keep(Section):
    rule: KeepRule = "all"
    """This chooses which rows a device considers or, from a [stream](streams.md), stores."""
    share: Share = 0.2
    """The [representative filter](methods.md#the-representative-filter) keeps this share of a device's
    unlabelled rows."""
    minimum: Count = 200
    """The filter keeps at least this many rows."""
    neighbours: Count = 150
    """In the filter, each row votes for this many neighbours, and at most a quarter of the rows."""
    encoder: str | None = None
    """The filter compares rows with this sentence encoder. Default: the frozen layers' cached output."""
    gradient: Literal["estimate", "head", "exact"] = "estimate"
    """This is what `valuable` values rows by: the paper's ODE-Est, ODE-Simplified, or ODE-Exact, which only
    emulation has."""
    plan: bool = False
    """If true, the server gives each device a quota of storage for each class."""
    holders: Count = 5
    """The plan first finds this many devices for each class."""
    classes: Count = 10
    """The plan gives one device at most this many classes."""
    weights: Literal["equal", "class", "velocity"] = "equal"
    """Stored rows weigh equally, by the plan as published, or by the arrivals that each stands for."""


class Stream(Section):
    capacity: Count | None = None
    """A device may store this many rows."""
    period: Count | None = None
    """An emulated device's share arrives once in this many rounds. Default: the run's."""
    order: Literal["shuffled", "file", "class"] = "shuffled"
    """Its rows arrive in this order. `class` makes each stream drift through its classes."""


class Label(Section):
    rule: LabelRule = "none"
    """This chooses which rows get pseudo labels, which are the model's own guesses."""
    threshold: Share = 0.95
    """`fixed-threshold` asks for this confidence, and the sharpness loss applies above it."""
    count: Count = 100
    """Each device makes this many pseudo labels, if there is no pace."""
    pace: Annotated[list[Count], Field(max_length=3)] = []
    """With `[f, n, k]`, every `f` rounds `n` devices label `k` percent more of their rows."""
    most_percent: Annotated[int, Field(ge=1, le=100)] = 100
    """The pace stops growing at this percentage of a device's rows."""
    search: Literal["none", "auto", "quick", "published"] = "none"
    """This [searches for a better pace](methods.md#pacing). `auto` is `quick` in runs of 60 rounds or
    more."""
    centred: bool = False
    """If true, the model's preference between classes is removed before each labelling, and nearness to their
    mean features is added."""
    gold_weight: Positive = 1
    """A given label weighs this much, where a pseudo label weighs 1."""

    @model_validator(mode="after")
    def _pace_is_whole(self) -> Self:
        if len(self.pace) not in (0, 3) or (self.search in ("quick", "published") and not self.pace):
            raise ValueError("give the pace as three numbers, such as pace = [1, 5, 15]")
        if self.search in ("quick", "published") and self.rule == "none":
            raise ValueError('there is no pace to search without pseudo labels; set rule = "balanced"')
        return self


class Tune(Section):
    rule: Literal["all", "bias", "plan", "lora", "head"] = "bias"
    """This chooses which parameters are trained."""
    layers: Count | Literal["all"] = "all"
    """This many layers are trained, from the top. The rest are frozen and cached."""
    most_layers: Count | Literal["all"] | None = None
    """A prompted `fes` tunes this many layers if held-out labels show that `layers` are too few. Default: no
    more."""
    full_layers: Whole = 0
    """Under `plan`, this many of the top layers train every weight, and the others train biases."""
    rank: Count = 8
    """LoRA's matrices have this rank."""
    depth: Count | None = None
    """Only this many of a text model's layers are loaded, from the bottom. `[levels]` sets it. Default:
    all."""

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
    """Training on a device minimises this loss."""
    delta: Literal["last", "posterior"] = "last"
    """A device sends its last weights, or [FedPA's](methods.md#fedpa) correction of them."""
    burn_in_rounds: Whole = 0
    """This many rounds pass before FedPA's correction is used."""
    burn_in_epochs: Whole = 1
    """This many of a round's epochs give FedPA no sample. Every later epoch gives one."""
    shrinkage: Amount = 0.1
    """This says how far FedPA trusts its samples' covariance. With 0, the update goes to their mean."""
    shrinkage_unit: Literal["spread", "absolute"] = "spread"
    """With `spread`, the shrinkage is relative to the samples' own. With `absolute`, it is the paper's
    rho."""
    shots: Count = 5
    """A batch of `maml` or `protonet` has at most this many support rows of each class. The rest are its
    query."""
    inner_steps: Count = 1
    """MAML takes this many steps on the support rows."""
    inner_rate: Positive = 0.1
    """MAML's inner steps have this learning rate."""
    second_order: bool = True
    """If true, MAML differentiates through its inner steps."""
    radius: Amount = 0.1
    """The sharpness loss perturbs the weights this far. It is the paper's rho."""
    pull: Amount = 1e-4
    """This weighs FedMatch's penalty on the gap between the server's and the devices' halves of the
    weights."""
    view: View = "none"
    """Rows are augmented like this in training with pseudo labels. Any view but `none` labels them from a
    weak one."""
    gold_view: View = "none"
    """Rows are augmented like this in training on given labels alone."""
    optimiser: Literal["adamw", "sgd"] = "adamw"
    """A device trains with this optimiser. AdamW starts afresh each round, and SGD has Nesterov momentum."""
    rate: Positive | None = None
    """This is a device's learning rate. Default: 0.03 for SGD; for AdamW, 2e-3 on biases, 1e-3 on LoRA and
    new layers, and 2e-5 on other weights."""
    schedule: Literal["linear", "constant", "cosine"] = "linear"
    """The learning rate falls to zero within each round under `linear`, and over the stage's rounds under
    `cosine`."""
    momentum: Fraction = 0.9
    """A device's SGD has this momentum."""
    keep_momentum: bool = False
    """If true, a device carries SGD's momentum from one of its rounds to the next."""
    decay: Amount | None = None
    """Matrices get this weight decay. Default: 0.01 for AdamW, and 5e-4 for SGD."""
    clip: Amount = 1.0
    """Gradients are clipped to this norm, unless it is 0."""
    batch: Count = 4
    """Each step trains on this many rows."""
    gold_batch: Count | None = None
    """This replaces `batch` in training on given labels alone. Default: `batch`."""
    epochs: Count = 1
    """A device makes this many passes over its labelled rows in a round."""
    gold_epochs: Count = 2
    """This replaces `epochs` in training on given labels alone."""


class Merge(Section):
    rule: MergeRule = "mean"
    """This combines the updates. `median` and `trimmed`, which cuts a fifth from each end, ignore
    `weights`."""
    weights: Literal["count", "uniform", "status"] = "count"
    """Updates weigh by their number of rows, equally, or by how unsure the model was on their device."""
    optimiser: Literal["sgd", "adam", "adagrad"] = "sgd"
    """The server steps with this optimiser, and takes the combined update for a gradient."""
    rate: Positive = 1.0
    """This is the server's learning rate. For Adam and Adagrad, the default is 0.01."""
    momentum: Fraction = 0.0
    """The server's SGD has this momentum."""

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
    """The [levels'](levels.md) models have this many layers, deepest first."""
    ratios: list[Count] = []
    """Devices are shared among the levels in these ratios, the strongest deepest. Default: each gets the
    deepest that fits it."""
    example_s: Positive = 0.5
    """With no ratios, a device may take this long to train on a text of 64 tokens."""
    rule: Literal["life", "inclusive", "small", "large", "exclusive"] = "life"
    """This says how levels learn from each other. The last three train only one model."""
    share: Annotated[float, Field(ge=0, le=1)] = 0.3
    """A leader fine-tunes the level below on this share of its labels. It is LIFE's p."""
    period: Whole = 3
    """Shared layers are averaged every so many rounds, or never with 0. It is LIFE's T."""
    order: Literal["down", "up"] = "down"
    """Neighbouring levels are paired in this order."""
    group: Count = 4
    """This many of a round's devices share one leader."""
    distillation: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The teacher has this weight in a leader's loss, and the labels have the rest."""
    temperature: Positive = 2.0
    """The teacher's probabilities are softened by this temperature."""
    relay: Whole = 8
    """Up to this many leaders of each level teach the shallowest in turn, after the last round."""
    variants: Annotated[int, Field(ge=0, le=100)] = 2
    """In that relay, each text gets this many variants with random words, which the teacher labels."""
    momentum: Fraction = 0.2
    """This share of a top layer's update comes from the level above. It is InclusiveFL's beta."""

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
    """If true, each device ends the run by [adapting the model](personal.md) to its own labels."""
    shots: Whole = 0
    """Each unseen owner in `data.test` adapts the model on this many labels a class. With 0 there is no such
    test."""
    epochs: Count = 10
    """Tuning makes this many passes over an owner's labels."""
    rate: Positive | None = None
    """Tuning has this learning rate, except under `maml`. Default: as suits what is trained."""


class Stop(Section):
    patience: Whole = 0
    """The last stage ends after this many rounds with no gain on held-out labels, or never with 0."""


class Budget(Section):
    time_s: Positive | None = None
    """The run ends within this time, which is modelled if `split.board` is set, and otherwise elapsed."""
    energy_j: Positive | None = None
    """The run ends within this energy, summed over all devices."""
    memory_bytes: Annotated[Count, Field(strict=False)] | None = None
    """A device's worker may use this much. `plan` tunes fewer layers to fit, and a run that cannot fit is
    refused."""


class Cache(Section):
    folder: str | None = None
    """Runs share this cache of features, which outlives them. Default: one for each device."""
    limit_bytes: Whole = 2_000_000_000
    """Each cache holds at most this much. What does not fit is computed again."""
    keep: bool = True
    """If true, a finished run keeps its emulated devices' caches, for `--from`."""


class Privacy(Section):
    masking: bool = True
    """If true, devices [mask](privacy.md) their sums and updates, so the server reads only totals."""
    epsilon: Annotated[float, Field(ge=0.1, le=1000)] | None = None
    """The run may spend this much [differential privacy](differential-privacy.md). Default: no noise."""
    delta: Delta = 1e-6
    """This is the chance that goes with `epsilon`. Keep it well below one over the number of rows."""
    min_pod: Annotated[int, Field(ge=3)] = 3
    """With `epsilon`, at least this many devices share the noise. More add less, but sit out more often."""


class Publish(Section):
    held_out: Fraction = 0.2
    """On a fleet, no run fits this share of the labels. They decide whether a model is
    [published](upkeep.md#publishing)."""


class Recipe(Section):
    method: str = "auto"
    """This names the [preset](methods.md), which every other key overrides."""
    stages: Stages
    """These stages run, in order. The preset sets them."""
    model: str | Annotated[list[str], Field(min_length=1)] = ""
    """This is a Hub name, a folder or a [built-in model](light.md). A list is an ensemble. Default: as suits
    the data."""
    backend: Backend | list[Backend] = "auto"
    """This runs the model, or each member. [The light path](light.md#the-light-path) says what `auto`
    chooses."""
    revision: str | None = None
    """This pins the commit, tag or branch of a Hub model. Default: this machine's copy, or the newest."""
    seed: int = 0
    """This seeds the split and all training."""
    rounds: Whole = 10
    """The last training stage takes at most this many rounds, and 0 skips it."""
    threads: Count | None = None
    """Each device uses this many threads. Default: its machine's cores, up to 4."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Devices multiply in this precision. `auto` is int8 on `onnx`, and otherwise bf16 where the processor
    has it."""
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
