"""What the recurrent outline model gains from its reward, in training and adapting, beside equal time without it.

python benchmarks/self_critical.py DATA NEW_DATA --out DIR [--steps N] [--objects N] [--seeds N] [--unbroken]

Everything runs on one thread and is timed in CPU seconds, so the machine may be busy. What DIR holds is not run again.
"""

import argparse
import json
import math
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import machine
import numpy as np

import foveal

REWARD_SHARE = 0.25
"""The self-critical stage's share of a run's steps."""
SUPERVISED = ("teacher", "joint")
CONTROL_LR = 6e-4
"""The control of training warms up to this rate and decays again. It is low, as the base is trained."""
PLAIN_LR = 6e-4
"""The control of adapting has three times the default rate, which does better on so different a domain."""
# The first guesses of how many supervised steps take as long as one by the reward.
TRAINING_STEPS = 1.2
ADAPTING_STEPS = 3.57
STEPS_PER_OBJECT = 1.25


@dataclass(frozen=True)
class Result:
    iou: float
    vertices: float
    steps: int
    seconds: float


@dataclass(frozen=True)
class Trial:
    """The runs of one seed."""

    data: Path
    new_data: Path
    folder: Path
    seed: int
    steps: int
    objects: int

    def _once(self, name: str, measure: Callable[[Path], Result]) -> Result:
        record = self.folder / f"{name}.json"
        if not record.exists():
            shutil.rmtree(self.folder / name, ignore_errors=True)  # a resumed run's time would be short
            record.write_text(json.dumps(asdict(measure(self.folder / name))))
        return Result(**json.loads(record.read_text()))

    def _train(self, name: str, **settings: object) -> Result:
        """Each stage is validated once, at its end, and the better one counts."""

        def measure(out: Path) -> Result:
            start = time.process_time()
            run = foveal.train(
                "outline", self.data, out=out, model="recurrent", seed=self.seed, threads=1, val_every=10**9, **settings
            )
            return Result(
                *(run.best_validation[key] for key in ("iou", "vertices")), run.steps, time.process_time() - start
            )

        return self._once(name, measure)

    def _adapt(self, name: str, **settings: object) -> Result:
        def measure(out: Path) -> Result:
            start = time.process_time()
            run = foveal.adapt(
                self.folder / "reward",
                self.new_data,
                out=out,
                objects=self.objects,
                seed=self.seed,
                threads=1,
                **settings,
            )
            return self._on_new_data(out, run.steps, time.process_time() - start)

        return self._once(name, measure)

    def _on_new_data(self, run: Path, steps: int = 0, seconds: float = 0.0) -> Result:
        scores = foveal.load(run).evaluate(self.new_data)
        return Result(scores["iou"], scores["vertices"], steps, seconds)

    def base(self) -> Result:
        return self._train("base", stages=SUPERVISED, steps=round(self.steps * (1 - REWARD_SHARE)))

    def training(self) -> dict[str, Result]:
        base, start = self.base(), self.folder / "base" / "last.safetensors"
        reward = self._train("reward", init=start, stages="self-critical", steps=self.steps - base.steps)
        control = as_long_as(
            reward.seconds,
            reward.steps * TRAINING_STEPS,
            lambda steps: self._train(f"control-{steps}", init=start, stages=SUPERVISED, steps=steps, lr=CONTROL_LR),
        )
        return {"the base": base, "then supervised": control, "then self-critical": reward}

    def unbroken(self) -> dict[str, Result]:
        """The control is one run from the start, whose rate falls just once."""
        base, _, reward = self.training().values()
        seconds = base.seconds + reward.seconds
        control = as_long_as(
            seconds,
            base.steps + reward.steps * TRAINING_STEPS,
            lambda steps: self._train(f"unbroken-{steps}", stages=SUPERVISED, steps=steps),
        )
        return {"supervised": control, "all stages": Result(reward.iou, reward.vertices, self.steps, seconds)}

    def adapting(self) -> dict[str, Result]:
        frozen = self._once("frozen", lambda _: self._on_new_data(self.folder / "reward"))
        reward = self._adapt("adapted", reward=True, steps_per_object=STEPS_PER_OBJECT)
        plain = as_long_as(
            reward.seconds,
            reward.steps * ADAPTING_STEPS,
            lambda steps: self._adapt(f"plain-{steps}", steps_per_object=steps / self.objects, lr=PLAIN_LR),
        )
        return {"frozen": frozen, "adapt": plain, "adapt --reward": reward}


def as_long_as(seconds: float, steps: float, control: Callable[[int], Result]) -> Result:
    """The first run of `control` that takes `seconds` or more. One that falls short is repeated with more steps."""
    while (result := control(math.ceil(steps))).seconds < seconds:
        steps *= 1.1 * seconds / result.seconds
    return result


def table(title: str, seeds: list[dict[str, Result]]) -> str:
    """A row for each run, with how far the last one is ahead of it."""
    ious = {name: [each[name].iou for each in seeds] for name in seeds[0]}
    *_, last = ious.values()
    rows = [f"| {title} | `iou` by seed | mean | the reward's gain | vertices | steps | CPU s |", "|---" * 7 + "|"]
    for name, own in ious.items():
        _, vertices, steps, seconds = np.mean([list(asdict(each[name]).values()) for each in seeds], axis=0)
        gain = "" if own is last else f"{np.mean(last) - np.mean(own):+.3f}"
        by_seed = ", ".join(f"{iou:.3f}" for iou in own)
        rows.append(
            f"| {name} | {by_seed} | {np.mean(own):.3f} | {gain} | {vertices:.0f} | {steps:.0f} | {seconds:.0f} |"
        )
    return "\n".join(rows) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("new_data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=240, help="of all three stages together")
    parser.add_argument("--objects", type=int, default=80, help="of NEW_DATA, to adapt on")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--unbroken", action="store_true", help="also a supervised run as long as all three stages")
    given = parser.parse_args()
    trials = [
        Trial(
            given.data,
            given.new_data,
            given.out / f"{given.steps}-{given.objects}-{seed}",
            seed,
            given.steps,
            given.objects,
        )
        for seed in range(given.seeds)
    ]
    print(table(f"on `{given.data.name}`", [each.training() for each in trials]), flush=True)
    print(table(f"then on `{given.new_data.name}`", [each.adapting() for each in trials]), flush=True)
    if given.unbroken:
        print(table(f"whole runs on `{given.data.name}`", [each.unbroken() for each in trials]))
    print(machine.describe())


if __name__ == "__main__":
    main()
