"""Every setting, with its default and its limits. docs/configuration.md explains them."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from align_mol.config_types import Answer, Folder, Function, ModelName, Name, Section, Source
from align_mol.core import tradeoffs
from align_mol.errors import AlignMolError

MAX_TRADEOFFS = 500


class Finetune(Section):
    model: ModelName | None = None
    epochs: PositiveFloat = 2
    learning_rate: PositiveFloat = 3e-4
    pairs_per_step: PositiveInt = 8
    rank: PositiveInt = 16


class Server(Section):
    """An OpenAI-compatible endpoint."""

    url: str = Field(pattern=r"^https?://")
    model: str
    api_key_env: str | None = None
    concurrency: int = Field(default=8, ge=1, le=1024)


class Rubric(Section):
    question: str = Field(min_length=1)
    answers: list[Answer] = Field(default=["No", "Yes"], min_length=2)
    model: ModelName | None = None
    server: Server | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.model and self.server:
            raise ValueError("choose one of model and server")
        if len({answer.casefold() for answer in self.answers}) < len(self.answers):
            raise ValueError("`answers` has one twice")
        return self


class Reward(Section):
    """How replies are scored, for training or by a judge."""

    labels: Source | None = None
    column: str | None = None
    columns: dict[str, str] | None = None
    max_labels: PositiveInt | None = None
    backbone: ModelName | None = None
    finetune: Annotated[Finetune | None, BeforeValidator(lambda v: {} if v is True else None if v is False else v)] = (
        None
    )
    reward_model: ModelName | None = None
    label: str | int | None = None
    sees: Literal["conversation", "reply"] | None = None
    function: Function | None = None
    rubric: Annotated[Rubric | None, BeforeValidator(lambda v: {"question": v} if isinstance(v, str) else v)] = None
    minimize: bool = False
    veto: float | None = None

    @property
    def kind(self) -> str:
        return next(iter(self._chosen_kinds()), "probe")

    @property
    def direction(self) -> int:
        """−1 where a lower score is better. A model that is fitted here always scores better replies higher."""
        return -1 if self.minimize and self.kind not in ("probe", "finetune") else 1

    def scorer(self, policy: str) -> tuple[Any, ...]:
        """What makes this the same model as another. A new question or calibration does not make a new model."""
        if self.rubric:
            return "rubric", self.rubric.server.model if self.rubric.server else self.rubric.model or policy
        if self.kind in ("probe", "finetune"):
            return self.kind, self.labels, self.column
        return self.kind, self.reward_model or self.function

    def violates(self, score: float) -> bool:
        return self.veto is not None and self.direction * score < self.direction * self.veto

    def _chosen_kinds(self) -> list[str]:
        return [key for key in ("finetune", "reward_model", "function", "rubric") if getattr(self, key) is not None]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self._chosen_kinds()) > 1:
            raise ValueError(f"choose one of {' and '.join(self._chosen_kinds())}")
        if self.labels is None and self.kind in ("probe", "finetune"):
            raise ValueError("give `labels`, a `reward_model`, a `function` or a `rubric`")
        if self.backbone and self.kind != "probe":
            raise ValueError("`backbone` is for a probe. A fine-tuned model takes `finetune: {model: NAME}`")
        needs = dict.fromkeys(("label", "sees"), "reward_model")
        for key, needed in (
            needs | dict.fromkeys(("max_labels", "column", "columns", "test_labels"), "labels")
        ).items():
            if getattr(self, key, None) is not None and getattr(self, needed) is None:
                raise ValueError(f"`{key}` has no effect without `{needed}`")
        return self


class Objective(Reward):
    test_labels: Source | None = None
    hint: str | None = None
    prompts: Source | None = None
    judge: Reward | None = None


class Sampling(Section):
    candidates: int = Field(default=4, ge=2, le=64)
    max_new_tokens: int = Field(default=512, ge=1, le=2**16)
    temperature: PositiveFloat = 0.8
    top_p: float = Field(default=1.0, gt=0, le=1)
    server: Server | None = None

    @property
    def drawing(self) -> dict[str, Any]:
        """The settings that go with the adapters. A server only ever supplies the pool's candidates."""
        return self.model_dump(exclude={"server"})


class Training(Section):
    method: Literal["auto", "conditioned", "separate"] = "auto"
    data: Literal["pool", "labels", "both"] = "pool"
    divergence: Literal["kl", "squared"] = "kl"
    scalarization: Literal["linear", "tchebycheff"] = "linear"
    beta: PositiveFloat = 0.1
    max_kl: PositiveFloat | None = 8
    learning_rate: PositiveFloat = 1e-3
    passes: PositiveFloat | None = None
    keep: Annotated[float, Field(gt=0, le=1)] | None = None
    prompts_per_step: PositiveInt = 4
    rank: PositiveInt = 16
    top_layers: float = Field(default=0.5, gt=0, le=1)
    held_out: float = Field(default=0.1, gt=0, le=0.5)
    activation_checkpointing: bool = False
    report_to: Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = []

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.method == "conditioned" and self.scalarization == "tchebycheff":
            raise ValueError("tchebycheff keeps running averages for one trade-off, so it needs `method: separate`")
        return self


class Evaluation(Section):
    prompt_sets: dict[Name, Source] = {}
    max_prompts: PositiveInt | None = None
    samples: int = Field(default=1, ge=1, le=64)
    adapters: dict[Name, ModelName] = {}


class Config(Section):
    model: ModelName
    objectives: dict[Name, Objective] = Field(min_length=1, max_length=64)
    prompts: Source | None = None
    output_dir: Folder = Field(default=Path("runs/default"), validate_default=True)
    max_prompts: int | None = Field(default=None, ge=2)
    max_prompt_tokens: int = Field(default=2048, ge=16, le=2**20)
    tradeoffs: int | list[dict[str, float]] = 5
    seed: int = Field(default=0, ge=0, lt=2**32)
    dtype: Literal["auto", "float32", "bfloat16", "4bit"] = "auto"
    batch_tokens: PositiveInt | None = None
    sampling: Sampling = Sampling()
    training: Training = Training()
    evaluation: Evaluation = Evaluation()

    @property
    def names(self) -> list[str]:
        return list(self.objectives)

    @property
    def judges(self) -> dict[str, str]:
        """For each objective, the key in `rewards` of the model that judges it."""
        return {name: f"{name}.judge" if objective.judge else name for name, objective in self.objectives.items()}

    @property
    def vetoes(self) -> dict[str, str]:
        """For each objective with a veto, the key in `rewards` of the model whose veto the evaluation counts."""
        rewards = self.rewards
        return {name: key for name in self.names for key in (name, self.judges[name]) if rewards[key].veto is not None}

    @property
    def rewards(self) -> dict[str, Reward]:
        """The objectives' reward models, and the separate judges."""
        separate = {self.judges[name]: o.judge for name, o in self.objectives.items() if o.judge}
        return {**self.objectives, **separate}

    @property
    def hints(self) -> list[str]:
        return list(dict.fromkeys(objective.hint for objective in self.objectives.values() if objective.hint))

    @property
    def method(self) -> str:
        """`auto` is one conditioned training wherever that takes fewer steps than a training for each trade-off."""
        if self.training.method != "auto":
            return self.training.method
        cheaper = len(self.weights()) > len(self.names) and self.training.scalarization == "linear"
        return "conditioned" if cheaper else "separate"

    def weights(self) -> dict[str, tuple[float, ...]]:
        """The trade-offs to write adapters for, by name."""
        if isinstance(self.tradeoffs, int):
            points = tradeoffs.grid(len(self.names), self.tradeoffs)
        else:
            points = [tradeoffs.normalize(weights, self.names) for weights in self.tradeoffs]
        return {tradeoffs.label(point, self.names): point for point in points}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        poolless = [name for name, objective in self.objectives.items() if objective.prompts is None]
        if self.prompts is None and poolless:
            raise ValueError(f"prompts: '{poolless[0]}' has no pool. Set `prompts` at the top or in the objective")
        for name, objective in self.objectives.items():
            if self.training.data == "labels" and (objective.labels is None or objective.veto is not None):
                raise ValueError(f"training.data: to train on labels alone, '{name}' needs `labels` and no `veto`")
        if len({name.casefold() for name in self.names}) < len(self.names):
            raise ValueError("objectives: two names differ only in case, which folder names may not")
        if len(self.hints) >= self.sampling.candidates:
            raise ValueError(f"sampling.candidates: {len(self.hints)} hints need {len(self.hints) + 1} or more")
        if isinstance(self.tradeoffs, int) and self.tradeoffs < 2:
            raise ValueError("tradeoffs: a grid needs 2 or more points along each edge")
        edges = len(self.names) - 1
        count = math.comb(self.tradeoffs + edges - 1, edges) if isinstance(self.tradeoffs, int) else len(self.tradeoffs)
        if not 0 < count <= MAX_TRADEOFFS:
            raise ValueError(f"tradeoffs: this asks for {count} adapters. A run writes 1 to {MAX_TRADEOFFS}")
        try:
            longest = max(len(name.encode()) for name in self.weights())
        except AlignMolError as error:
            raise ValueError(f"tradeoffs: {error}") from None
        if taken := {tradeoffs.BASE, *self.weights()} & set(self.evaluation.adapters):
            raise ValueError(f"evaluation.adapters: the name '{taken.pop()}' is taken. Choose another")
        if longest > 240:
            raise ValueError("objectives: together the names are too long for an adapter's folder name. Shorten them")
        return self
