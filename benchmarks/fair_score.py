"""The reported score against the truth, on simulated runs of 20 validations: python benchmarks/fair_score.py"""

import numpy as np
from scipy.special import ndtri

from foveal.engine.estimate import Contest, Validation, parts_of, runs_of

RUNS = 400
CASES = {"at chance": (np.full(20, 0.5), 0.0), "from 0.5 to 0.9": (np.linspace(0.5, 0.9, 20), 0.7)}
"""The true top-1 at each validation, and the share of a sample's difficulty that is the same in all of them."""


def simulate(generator: np.random.Generator, samples: int, truths: np.ndarray, shared: float) -> list[float]:
    """The errors of the best validation and of the reported score, whether the interval holds, and its width."""
    runs = runs_of(samples)
    parts = [np.r_[tuple(runs[run] for run in part)] for part in parts_of(len(runs))]
    contest, best, best_truth, lasting = Contest(), -1.0, 0.0, generator.normal(size=samples)
    for truth in truths:
        is_right = shared**0.5 * lasting + (1 - shared) ** 0.5 * generator.normal(size=samples) < ndtri(truth)
        score, without = is_right.mean(), [{"top1": np.delete(is_right, part).mean()} for part in parts]
        contest.add(Validation.of({"top1": score}, without, list(map(len, parts)), "top1", ()), score > best)
        if score > best:
            best, best_truth = score, truth
    estimate = contest.estimate()
    low, high = estimate.intervals["top1"]
    return [best - best_truth, estimate.metrics["top1"] - best_truth, low <= best_truth <= high, high - low]


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    for name, case in CASES.items():
        for samples in (20, 200):
            best, reported, holds, width = np.mean([simulate(generator, samples, *case) for _ in range(RUNS)], axis=0)
            print(f"| {name} | {samples} | {best:+.3f} | {reported:+.3f} | {holds:.0%} | {width:.2f} |")
