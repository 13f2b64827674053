"""Fit the task classifier to the built-in prompts, and write its weights into the package.

python scripts/fit_classifier.py
"""

import math
from collections import Counter

import numpy as np

from mlx_expert_pager.placement import classifier
from mlx_expert_pager.placement.classifier import TASKS, Model, examples, features, hashed

RIDGE = 0.3


def fit() -> Model:
    labels, texts = zip(*((task, text.lower()) for task in TASKS for text in examples(task)))
    frequency = Counter(feature for text in texts for feature in features(text))
    # A whole word counts double.
    rarity = {
        hashed(feature): math.log(len(texts) / count) * (2 if feature[0] == "=" else 1)
        for feature, count in sorted(frequency.items())
    }
    hashes = sorted(rarity)
    model = Model(
        np.array(hashes, np.uint32),
        np.array([rarity[each] for each in hashes], np.float16),
        np.zeros((len(hashes), len(TASKS)), np.float16),
    )
    inputs = np.zeros((len(texts), len(hashes)), np.float32)
    for row, text in zip(inputs, texts):
        row.put(*model.vector(text))
    targets = np.array(labels)[:, None] == np.array(TASKS)
    # The dual form, since there are far fewer prompts than features.
    dual = np.linalg.solve(inputs @ inputs.T + RIDGE * np.eye(len(texts)), targets)
    model.weights[:] = inputs.T @ dual.astype(np.float32)
    return model


if __name__ == "__main__":
    np.savez_compressed(str(classifier.WEIGHTS), **fit()._asdict())
