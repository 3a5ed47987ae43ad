"""Teaches a small neural network to tell two rings apart, with a checkpoint after each epoch."""

import hashlib
import json
import math
import os
import random
from pathlib import Path

HIDDEN = 12
LEARNING_RATE = 0.02

Weights = dict[str, list[float]]
Point = tuple[float, float, int]


def rings(count: int) -> list[Point]:
    rng = random.Random(0)
    points = []
    for index in range(count):
        label, angle = index % 2, rng.uniform(0, math.tau)
        radius = 0.5 + label + rng.gauss(0, 0.2)
        points.append((radius * math.cos(angle), radius * math.sin(angle), label))
    return points


def learn(weights: Weights, point: Point) -> float:
    """One step of gradient descent. Returns the loss before it."""
    x, y, label = point
    wx, wy, bias, out = (weights[name] for name in ("x", "y", "bias", "out"))
    hidden = [math.tanh(wx[i] * x + wy[i] * y + bias[i]) for i in range(HIDDEN)]
    guess = 1 / (1 + math.exp(-sum(w * h for w, h in zip(out, hidden, strict=True))))
    step = LEARNING_RATE * (guess - label)
    for i, h in enumerate(hidden):
        inner = step * out[i] * (1 - h * h)
        out[i] -= step * h
        wx[i] -= inner * x
        wy[i] -= inner * y
        bias[i] -= inner
    return -math.log(guess if label else 1 - guess)


def main() -> None:
    checkpoint = Path(os.environ["STOKER_CHECKPOINT_DIR"], "state.json")
    if checkpoint.exists():
        done, weights = json.loads(checkpoint.read_text())
        print(f"resuming after epoch {done}")
    else:
        rng = random.Random(1)
        done = 0
        weights = {
            name: [rng.gauss(0, 1) for _ in range(HIDDEN)] for name in ("x", "y", "bias", "out")
        }

    points = rings(4000)
    for epoch in range(done + 1, int(os.environ["EPOCHS"]) + 1):
        # Seeded by the epoch, so that a resumed run takes the very same steps.
        batch = random.Random(epoch).sample(points, len(points))
        loss = sum(learn(weights, point) for point in batch) / len(batch)
        # Renamed into place, so that a kill never leaves half a checkpoint.
        draft = checkpoint.with_suffix(".draft")
        draft.write_text(json.dumps([epoch, weights]))
        draft.replace(checkpoint)
        print(f"epoch {epoch}: loss {loss:.4f}")

    model = json.dumps(weights)
    Path("model.json").write_text(model)
    print(f"model {hashlib.sha256(model.encode()).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
