"""What a run knows of the images that it has seen, and which images of other data `eval` therefore scores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Self

from foveal.base.errors import UsageError, counted
from foveal.datasets.findings import Findings
from foveal.datasets.splits import VAL_SHARE


class Picture(NamedTuple):
    """What it takes to know an image again."""

    name: str
    digest: str
    """Of its file."""
    thumbnail: bytes


@dataclass(frozen=True)
class History:
    by_name: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """The digest and the split of each image of the run's data."""
    by_digest: Mapping[str, str] = field(default_factory=dict)
    """The split of each file's content: train if any file with that content was trained on."""
    trained: Sequence[Picture] = ()
    """Empty for an exported file and for a run of format 1, which therefore know only identical copies."""
    is_resumed: bool = False
    """The run goes on, so no image may change sides, not even one that was edited."""

    @classmethod
    def of(cls, fingerprint: Mapping[str, str], trained: Sequence[Picture], is_resumed: bool = False) -> Self:
        """From a run's record, in which an item is its digest and then, for an image, its split."""
        words = {name: str(facts).split(" ") for name, facts in fingerprint.items()}
        by_name = {name: (each[0], "val" if each[1:2] == ["val"] else "train") for name, each in words.items()}
        by_digest = dict.fromkeys((digest for digest, _ in by_name.values()), "val")
        by_digest |= {digest: split for digest, split in by_name.values() if split == "train"}
        return cls(by_name, by_digest | {each.digest: "train" for each in trained}, trained, is_resumed)

    def split_of(self, name: str, digest: str | None) -> str | None:
        """The side that an image had, if any."""
        recorded, split = self.by_name.get(name, ("", None))
        if digest == recorded:
            return split
        return self.by_digest.get(digest or "", split if self.is_resumed else None)


class Division(Enum):
    """How images are divided between train and val, once they are read."""

    GIVEN = auto()
    """Each stays in its split."""
    AUTOMATIC = auto()
    """About a fifth is held out."""
    UNSEEN = auto()
    """All are val, but for new near copies of what the run trained on."""


class Listed(NamedTuple):
    """An image that is not read yet."""

    name: str
    split: str | None
    """As the data names it."""
    digest: Callable[[], str | None]


class Choice(NamedTuple):
    """What `eval` reads."""

    split: str
    """The one to score."""
    splits: dict[int, str]
    """The split of each image to read, by its position."""
    division: Division = Division.GIVEN

    def to_read(self, limit: int | None) -> int | None:
        """How many images to read for about `limit` to be in the split."""
        return limit and round(limit / VAL_SHARE) if self.division is Division.AUTOMATIC else limit


def choose(images: Sequence[Listed], asked: str | None, history: History, findings: Findings) -> Choice:
    """The images of the split that is `asked` for. Where the data has no val split, the run's own sides hold."""
    named = {image.split for image in images}
    if asked is None and "test" in named and not named & {"train", "val"}:
        raise UsageError("The data has only a test split. Pass --split test.")
    split, pool = asked or "val", [at for at, image in enumerate(images) if image.split != "test"]
    if split == "all":
        return Choice("test", dict.fromkeys(range(len(images)), "test"))
    if split == "test" or ("val" in named and named & {"train", None}):
        return Choice(split, {at: split for at, image in enumerate(images) if (image.split or "train") == split})

    sides = {at: history.split_of(images[at].name, images[at].digest()) for at in pool} if history.by_digest else {}
    trained = [at for at, side in sides.items() if side == "train"]
    if trained and split == "train":
        return Choice(split, dict.fromkeys(trained, split))
    if 0 < len(trained) < len(pool):
        findings.notes.append(f"Left out {counted(len(trained), 'image')} that the run trained on.")
        return Choice(split, {at: split for at in pool if sides[at] != "train"}, Division.UNSEEN)
    if asked is None and "train" not in named:
        findings.notes.append("The data has no splits, so all of it is scored.")
    elif split == "train" or not ("val" in named or any(sides.values())):
        return Choice(split, dict.fromkeys(pool, "train"), Division.AUTOMATIC)
    return Choice(split, dict.fromkeys(pool, split))
