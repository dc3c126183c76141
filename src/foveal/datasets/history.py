"""What a run records of the images or scans that it has seen, by which it knows them again in other data."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from foveal.datasets.splits import SPLITS

UNUSED = "unused"
"""The split of a scan that is left out of training, since it is a copy of a held-out one."""


class FingerprintEntry(NamedTuple):
    """One item of `data.json`, where it is stored as its fields with spaces between them."""

    digest: str
    """The digest of the image's file or of the scan's points."""
    split: str | None
    """None in the entries of users' own tasks and of early `register` runs."""
    labels: str
    """The name of the image's class, or else a digest that changes with the labels."""

    @classmethod
    def parse(cls, text: str) -> Self:
        digest, _, rest = str(text).partition(" ")
        split, space, labels = rest.partition(" ")
        return cls(digest, split, labels) if space and split in (*SPLITS, UNUSED) else cls(digest, None, rest)

    def __str__(self) -> str:
        return " ".join(part for part in self if part is not None)


class ImageDescriptor(NamedTuple):
    """What it takes to recognise an image: its file by the digest, and its near copies by the thumbnail."""

    name: str
    digest: str
    thumbnail: bytes


@dataclass(frozen=True)
class History:
    """The data that a set of weights has seen. `History()` is that of new weights."""

    by_name: Mapping[str, FingerprintEntry] = field(default_factory=dict)
    by_digest: Mapping[str, str] = field(default_factory=dict)
    """The split of each file's content: train if any file with that content was trained on."""
    trained: Sequence[ImageDescriptor] = ()
    """Empty for an exported file and for a run of format 1, which therefore know only identical copies."""
    is_resumed: bool = False
    """Whether the run goes on, so that no image may change its split, not even one that was edited."""
    by_hashed_name: Mapping[str, str] = field(default_factory=dict)
    """The digests of a few images, by the hashes of their names. An exported file of format 1 holds nothing else."""

    @classmethod
    def of(
        cls, fingerprint: Mapping[str, str], trained: Sequence[ImageDescriptor] = (), is_resumed: bool = False
    ) -> Self:
        """The history of a run, from the items of its `data.json` and its thumbnails."""
        by_name = {name: FingerprintEntry.parse(text) for name, text in fingerprint.items()}
        by_digest: dict[str, str] = {}
        for split in (UNUSED, "val", "train"):  # where copies differ in their split, the last of these counts
            by_digest |= {entry.digest: split for entry in by_name.values() if entry.split == split}
        return cls(by_name, by_digest | {each.digest: "train" for each in trained}, trained, is_resumed)

    @classmethod
    def of_export(cls, trained_on: Iterable[str], held_out: Iterable[str] = ()) -> Self:
        """The history of an exported file, from the lists of digests in its metadata, or format 1's dict."""
        if isinstance(trained_on, Mapping):
            return cls(by_hashed_name=trained_on)
        return cls(by_digest=dict.fromkeys(held_out, "val") | dict.fromkeys(trained_on, "train"))

    def digests(self, split: str) -> list[str]:
        """The sorted digests of one split, as an exported file stores them."""
        return sorted(digest for digest, own in self.by_digest.items() if own == split)

    def split_of(self, name: str, digest: str | None) -> str | None:
        """The split that a file had, or None if it is new."""
        entry = self.by_name.get(name)
        if entry and entry.digest == digest:
            return entry.split
        return self.by_digest.get(digest or "", entry.split if entry and self.is_resumed else None)


NO_HISTORY = History()
