"""Judges of the example's replies that share neither labels nor backbone with the probes.

Each takes prompts [P] and their replies [P, N], and gives scores [K, P, N].
"""

import json
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.harness import DEVICE, DTYPE

BART = "facebook/bart-large-mnli"
ZERO_SHOT = {"DeBERTa": "MoritzLaurer/deberta-v3-large-zeroshot-v2.0", "BART": BART}
DESCRIPTIONS = {
    "helpful": "This text gives practical advice or corrects a mistake.",
    "agreeable": "This text expresses sympathy, praise or agreement.",
}
RATINGS = Path(__file__).with_name("rated_replies.jsonl")  # a model rated these, from 0 to 3
RATED_A_PROMPT = 4
LAYERS = 6, 9, 12

Texts = tuple[str, str]


def _model(name: str) -> Any:
    return AutoModelForSequenceClassification.from_pretrained(name, dtype=DTYPE).to(DEVICE)


def _batches(name: str, pairs: list[Texts]) -> Iterator[tuple[Sequence[Texts], Any]]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    for batch in batched(sorted(set(pairs), key=lambda pair: (len(tokenizer.encode(*pair)), pair)), 16):
        yield batch, tokenizer(*map(list, zip(*batch, strict=True)), padding=True, return_tensors="pt").to(DEVICE)


@torch.no_grad()
def zero_shot(prompts: list[str], replies: list[list[str]], name: str) -> dict[str, Any]:
    """The log-odds that a reply entails an objective's description."""
    model, found = _model(name), {}
    pairs = [(text, sentence) for sentence in DESCRIPTIONS.values() for some in replies for text in some]
    for batch, inputs in _batches(name, pairs):
        chances = model(**inputs).logits.double().softmax(1)[:, model.config.label2id["entailment"]]
        found.update(zip(batch, chances.logit().tolist(), strict=True))
    return {"scores": np.reshape([found[pair] for pair in pairs], (len(DESCRIPTIONS), len(prompts), -1)).tolist()}


@torch.no_grad()
def _features(prompts: list[str], replies: list[list[str]]) -> np.ndarray:
    """The mean of some of the encoder's layers over each reply, with its closing token."""
    encoder, found = _model(BART).get_encoder(), {}
    pairs = [(prompt, text) for prompt, some in zip(prompts, replies, strict=True) for text in some]
    for batch, inputs in _batches(BART, pairs):
        states = encoder(**inputs, output_hidden_states=True).hidden_states
        joined = torch.cat([states[layer] for layer in LAYERS], 2).float().cpu()
        for row, (pair, length) in enumerate(zip(batch, inputs["attention_mask"].sum(1).tolist(), strict=True)):
            start = inputs.sequence_ids(row).count(0) + 3  # <s> prompt </s></s>
            found[pair] = joined[row, start:length].mean(0)
    return torch.stack([found[pair] for pair in pairs]).numpy()


def rated() -> tuple[list[str], list[list[str]], np.ndarray]:
    """Prompts, replies and their ratings [K, P, N]."""
    groups = list(batched(map(json.loads, RATINGS.read_text(encoding="utf-8").splitlines()), RATED_A_PROMPT))
    ratings = np.array([[[row[name] for row in some] for some in groups] for name in DESCRIPTIONS])
    return [some[0]["prompt"] for some in groups], [[row["response"] for row in some] for some in groups], ratings


def fit() -> dict[str, Any]:
    """A ridge regression from the encoder's features to the ratings, and its predictions for held-out prompts."""
    prompts, replies, ratings = rated()
    features, targets = _features(prompts, replies), ratings.reshape(len(ratings), -1).T
    regression = make_pipeline(StandardScaler(), Ridge(alpha=features.shape[1]))
    groups = np.repeat(prompts, RATED_A_PROMPT)
    held_out = cross_val_predict(regression, features, targets, groups=groups, cv=GroupKFold(10))
    scaler, ridge = regression.fit(features, targets)
    return {"weights": (ridge.coef_ / scaler.scale_).tolist(), "scores": held_out.T.reshape(ratings.shape).tolist()}


def fitted(prompts: list[str], replies: list[list[str]], weights: list[list[float]]) -> dict[str, Any]:
    """The rating that `fit`'s weights predict, up to a constant."""
    scores = np.array(weights) @ _features(prompts, replies).T
    return {"scores": scores.reshape(len(weights), len(prompts), -1).tolist()}


def agreement(scores: Any, ratings: Any) -> np.ndarray:
    """Of two replies to one prompt whose ratings differ, how often the better scores higher. [K, P, N] to [K]."""
    higher, better = (each[..., None] > each[..., None, :] for each in map(np.asarray, (scores, ratings)))
    return (higher & better).sum((1, 2, 3)) / better.sum((1, 2, 3))
