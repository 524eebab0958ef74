"""examples/cpp_trainer.cc's job, in one process and in double precision."""

import numpy as np

BATCH, HIDDEN = 32, 16


def _uniform(random, bound, *shape):
    """NumPy's legacy generator is std::mt19937."""
    bits = random.randint(0, 2**32, shape, dtype=np.uint32)
    return bound * ((bits >> 8) / 2**23 - 1)


def output_weights(ranks, steps):
    randoms = [np.random.RandomState(rank) for rank in range(ranks)]
    drawn = [(_uniform(r, 1, HIDDEN, 3), _uniform(r, 1, HIDDEN)) for r in randoms]
    first, second = drawn[0]
    for _ in range(steps):
        points = np.concatenate([_uniform(random, 2, BATCH, 2) for random in randoms])
        inside = np.hypot(*points.T).astype(np.float32) < 1.5
        inputs = np.column_stack([points, np.ones(len(points))])
        hidden = np.tanh(inputs @ first.T)
        error = (1 / (1 + np.exp(-hidden @ second)) - inside) / len(points)
        first = first - (error[:, None] * second * (1 - hidden**2)).T @ inputs
        second = second - error @ hidden
    return second
