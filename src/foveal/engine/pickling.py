"""Sending a data set to new processes that do not run the program which defined it."""

import contextlib
import io
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle
import torch
from torch import Tensor

_ALIGNMENT = 64  # bytes, as in PyTorch's own allocator


@contextlib.contextmanager
def without_main() -> Iterator[None]:
    """In this block, the program's own module is as empty as it is in a spawned worker."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


class SharedPickle:
    """An object as a pickle that holds the program's own classes and functions, with its tensors in shared memory.

    All tensors lie in one block, since PyTorch would pass a file descriptor for each, and a process may pass few.
    """

    def __init__(self, value: object) -> None:
        pickler = _Pickler(file := io.BytesIO())
        with without_main():
            pickler.dump(value)
            pickler.dump(dict(pickler.classes_of_main))
        self._shared, self._pickle_start = pickler.shared, pickler.size
        self._block = torch.empty(pickler.size + file.tell(), dtype=torch.uint8).share_memory_()
        for start, storage in pickler.storages.values():
            self._block[start : start + storage.nbytes()] = torch.empty(0, dtype=torch.uint8).set_(storage)
        self._block[pickler.size :] = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)

    def unpickled(self) -> Any:
        """For a worker to call. Its `__main__` gains the program's classes, so that it can send their objects back."""
        file = io.BytesIO(self._block[self._pickle_start :].numpy().tobytes())
        unpickler = _Unpickler(file, self._block, self._shared)
        value = unpickler.load()
        vars(sys.modules["__main__"]).update(unpickler.load())
        return value


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.size = 0
        self.storages: dict[tuple[int, int], tuple[int, torch.UntypedStorage]] = {}
        """Each storage and where it starts in the block, by its address and length."""
        self.shared: list[Tensor] = []
        """The tensors that the program itself put in shared memory, so that workers see its changes to them."""
        self.classes_of_main: dict[str, type] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__":
            self.classes_of_main[value.__qualname__] = value
        return super().reducer_override(value)

    def persistent_id(self, value: Any) -> Any:
        if not _is_plain_tensor(value):
            return None
        if value.is_shared():
            self.shared.append(value)
            return len(self.shared) - 1
        storage = value.untyped_storage()
        if (key := (storage.data_ptr(), storage.nbytes())) not in self.storages:
            self.storages[key] = self.size, storage
            self.size += storage.nbytes() + -storage.nbytes() % _ALIGNMENT
        start, _ = self.storages[key]
        return value.dtype, start // value.itemsize + value.storage_offset(), tuple(value.shape), value.stride()


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, block: Tensor, shared: list[Tensor]) -> None:
        super().__init__(file)
        self._storage, self._shared = block.untyped_storage(), shared

    def persistent_load(self, place: Any) -> Tensor:
        if isinstance(place, int):
            return self._shared[place]
        dtype, offset, shape, stride = place
        return torch.empty(0, dtype=dtype).set_(self._storage, offset, shape, stride)


def _is_plain_tensor(value: Any) -> bool:
    """Whether its bytes, type, shape and strides are all there is to it."""
    is_dense = type(value) is Tensor and value.is_cpu and value.layout == torch.strided
    return is_dense and not (value.requires_grad or value.is_quantized or value.is_conj() or value.is_nested)
