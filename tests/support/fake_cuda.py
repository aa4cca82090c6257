"""A strict stand-in for the parts of CUDA that the writer uses. It follows torch/cuda/__init__.py and CUDA's manual.

- The current device belongs to the thread, and is 0 on a new thread.
- Setting a device, or a runtime call on the current one, opens a context on it.
- Leaving `torch.cuda.stream` sets the device that was current before it.
- Memory cannot be pinned twice, and is unpinned by the address at which it was pinned.
"""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from onsave.state import async_writer, buffers, snapshot


class FakeCuda:
    """With it, CPU tensors count as being on `gpu`. Nothing is copied to or from a real device."""

    def __init__(self, patch, gpu=3, pinnable=2**40):
        self.gpu, self._pinnable = torch.device("cuda", gpu), pinnable
        self.contexts, self.pinned, self.streams = set(), {}, []
        self._thread = threading.local()
        for name in ("set_device", "current_stream", "stream", "Stream"):
            patch.setattr(torch.cuda, name, getattr(self, name))
        patch.setattr(torch.cuda, "cudart", lambda: self)
        for module in (async_writer, snapshot):
            patch.setattr(module, "local_tensor", lambda tensor: SimpleNamespace(device=self.gpu))
        patch.setattr(buffers.BufferPool, "copy", self._checked(buffers.BufferPool.copy))
        self.set_device(self.gpu)

    def _checked(self, copy):
        def checked(pool, tensor):
            copied = copy(pool, tensor)
            start = buffers.local_tensor(copied).data_ptr()
            assert not self._pinnable or any(0 <= start - at < size for at, size in list(self.pinned.items()))
            return copied

        return checked

    def _current(self):
        return getattr(self._thread, "index", 0)

    def set_device(self, device):
        self._thread.index = device.index
        self.contexts.add(device.index)

    def current_stream(self, device):
        return SimpleNamespace(record_event=lambda: ("event", device))

    def Stream(self, device):
        stream = SimpleNamespace(device=device, calls=[])
        stream.wait_event = stream.calls.append
        stream.synchronize = lambda: stream.calls.append("synchronize")
        self.contexts.add(device.index)
        self.streams.append(stream)
        return stream

    @contextmanager
    def stream(self, stream):
        before = torch.device("cuda", self._current())
        self.set_device(stream.device)
        try:
            yield
        finally:
            self.set_device(before)

    def cudaHostRegister(self, address, size, flags):
        self.contexts.add(self._current())
        if size <= 0 or any(at < address + size and address < at + length for at, length in self.pinned.items()):
            return 1
        if sum(self.pinned.values()) + size > self._pinnable:
            return 2
        self.pinned[address] = size
        return 0

    def cudaHostUnregister(self, address):
        self.contexts.add(self._current())
        return 0 if self.pinned.pop(address, None) else 713
