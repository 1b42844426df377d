"""Every setting, with its default and its limits. docs/configuration.md explains them."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from align_mol.core import tradeoffs
from align_mol.errors import AlignMolError

MAX_TRADEOFFS = 500


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class HubData(Section):
    """The arguments of `datasets.load_dataset`."""

    dataset: str
    split: str = "train"
    name: str | None = None
    data_dir: str | None = None
    revision: str | None = None


def _locate(path: str | Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path())
    return (folder / Path(path).expanduser()).resolve()


def _source(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, str | Path):
        return _locate(value, info)
    if isinstance(value, dict):
        return HubData.model_validate(value)
    if isinstance(value, HubData | list) or hasattr(value, "column_names"):
        return value
    raise ValueError("give a file's path, {dataset: NAME} for a data set on the hub, a Dataset or a list of rows")


def _model_name(value: Any, info: ValidationInfo) -> Any:
    is_folder = isinstance(value, str | Path) and _locate(value, info).is_dir()
    return str(_locate(value, info)) if is_folder or isinstance(value, Path) else value


def _function(value: Any, info: ValidationInfo) -> Any:
    if callable(value):
        return value
    file, _, name = str(value).rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise ValueError("write it as FILE.py:NAME")
    return f"{_locate(file, info)}:{name}"


def _written(value: Any) -> Any:
    if isinstance(value, HubData):
        return value.model_dump(exclude_none=True)
    return str(value) if isinstance(value, str | Path) else "(in memory)"


def _name(value: str) -> str:
    if not value.replace("-", "_").isidentifier() or len(value) > 40:
        raise ValueError("a name has up to 40 letters, digits, '-' and '_', and starts with a letter")
    return value


Source = Annotated[Any, BeforeValidator(_source), PlainSerializer(_written)]
ModelName = Annotated[str, BeforeValidator(_model_name)]
Function = Annotated[str | Callable[..., Any], BeforeValidator(_function), PlainSerializer(_written)]
Name = Annotated[str, AfterValidator(_name)]


class Finetune(Section):
    model: ModelName | None = None
    epochs: PositiveFloat = 2
    learning_rate: PositiveFloat = 3e-4
    pairs_per_step: PositiveInt = 8
    rank: PositiveInt = 16


class Objective(Section):
    labels: Source | None = None
    test_labels: Source | None = None
    column: str | None = None
    max_labels: PositiveInt | None = None
    finetune: Annotated[Finetune | None, BeforeValidator(lambda v: {} if v is True else None if v is False else v)] = (
        None
    )
    reward_model: ModelName | None = None
    label: str | int | None = None
    sees: Literal["conversation", "reply"] | None = None
    function: Function | None = None
    minimize: bool = False
    veto: float | None = None
    hint: str | None = None
    prompts: Source | None = None

    @property
    def kind(self) -> str:
        return next(iter(self._chosen_kinds()), "probe")

    @property
    def direction(self) -> int:
        """−1 where a lower score is better. A model that is fitted here always scores better replies higher."""
        return -1 if self.minimize and self.kind in ("reward_model", "function") else 1

    def _chosen_kinds(self) -> list[str]:
        return [key for key in ("finetune", "reward_model", "function") if getattr(self, key) is not None]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self._chosen_kinds()) > 1:
            raise ValueError(f"choose one of {' and '.join(self._chosen_kinds())}")
        if self.labels is None and self.kind in ("probe", "finetune"):
            raise ValueError("give `labels`, a `reward_model` or a `function`")
        for key, needed in ("label", "reward_model"), ("sees", "reward_model"), ("max_labels", "labels"):
            if getattr(self, key) is not None and getattr(self, needed) is None:
                raise ValueError(f"`{key}` has no effect without `{needed}`")
        if self.labels is None and (self.test_labels is not None or self.column is not None):
            raise ValueError("`test_labels` and `column` have no effect without `labels`")
        return self


class Sampling(Section):
    candidates: int = Field(default=4, ge=2, le=64)
    max_new_tokens: PositiveInt = 512
    temperature: PositiveFloat = 0.8
    top_p: float = Field(default=1.0, gt=0, le=1)


class Training(Section):
    method: Literal["auto", "conditioned", "separate"] = "auto"
    data: Literal["pool", "labels", "both"] = "pool"
    divergence: Literal["kl", "squared"] = "kl"
    scalarization: Literal["linear", "tchebycheff"] = "linear"
    beta: PositiveFloat = 0.1
    max_kl: PositiveFloat | None = 8
    learning_rate: PositiveFloat = 1e-3
    passes: PositiveFloat = 1
    keep: float = Field(default=0.5, gt=0, le=1)
    prompts_per_step: PositiveInt = 4
    rank: PositiveInt = 16
    top_layers: float = Field(default=0.5, gt=0, le=1)
    held_out: float = Field(default=0.1, gt=0, le=0.5)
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


class Config(Section):
    model: ModelName
    objectives: dict[Name, Objective] = Field(min_length=1)
    prompts: Source | None = None
    output_dir: Annotated[Path, AfterValidator(_locate)] = Field(default=Path("runs/default"), validate_default=True)
    max_prompts: int | None = Field(default=None, ge=2)
    max_prompt_tokens: int = Field(default=2048, ge=16)
    tradeoffs: int | list[dict[str, float]] = 5
    seed: int = Field(default=0, ge=0, lt=2**32)
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    batch_tokens: PositiveInt | None = None
    sampling: Sampling = Sampling()
    training: Training = Training()
    evaluation: Evaluation = Evaluation()

    @property
    def names(self) -> list[str]:
        return list(self.objectives)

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
        if longest > 240:
            raise ValueError("objectives: together the names are too long for an adapter's folder name. Shorten them")
        return self
