"""Random choices that leave nothing out, however short the run."""


def deal(rng, weights):
    """Each choice once, in any order, and from then on by weight."""
    yield from rng.sample(list(weights), len(weights))
    while True:
        yield from rng.choices(list(weights), list(weights.values()))
