"""Runs a model's vision tower, on a thread of its own.

On the `cpu` backend that thread takes short turns on the pool with the engine's, so running
streams go on. A crop's work lasts only as long as someone holds its `Encoding`.
"""

import logging
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from dunnock import machine
from dunnock.core.executor import Capacity, Executor, Program, Step
from dunnock.core.vision import Vision
from dunnock.errors import DunnockError, InferenceError
from dunnock.formats.pictures import Picture, Size
from dunnock.formats.tensor import Floats
from dunnock.models.network import Network
from dunnock.stopping import WAKE_SECONDS, Stopped, heed_stop, is_stopping
from dunnock.text.chat.image_prompt import Crop

if TYPE_CHECKING:
    from PIL.Image import Image

EMBEDDING_CACHE_BYTES = 128 << 20
_LINGER_SECONDS = 1.0  # for the next crop, before the thread ends and frees its scratch memory


@dataclass(eq=False)
class Encoding:
    done: threading.Event = field(default_factory=threading.Event)
    rows: Floats | None = None
    failure: str = ""


class ImageEncoder:
    """Any thread may call any method."""

    def __init__(self, vision: Callable[[], Vision], compile: Callable[[Network], Program]) -> None:
        self.vision, self._compile = vision, compile
        self.encoded = 0  # crops that the tower has finished
        self._programs: dict[int, Program] = {}  # by the id of each of the tower's networks
        self._changed = threading.Condition()  # guards the rest
        self._held: weakref.WeakValueDictionary[bytes, Encoding] = weakref.WeakValueDictionary()
        self._recent: OrderedDict[bytes, Encoding] = OrderedDict()
        self._recent_bytes = 0
        self._queue: deque[tuple[Crop, weakref.ref[Encoding]]] = deque()
        self._thread: threading.Thread | None = None
        self._is_closing = False

    def request(self, crop: Crop) -> Encoding:
        with self._changed:
            if crop.digest in self._recent:
                self._recent.move_to_end(crop.digest)
            if (encoding := self._held.get(crop.digest)) is None:
                encoding = self._held[crop.digest] = Encoding()
                self._queue.append((crop, weakref.ref(encoding)))
                self._changed.notify()
                if self._thread is None:
                    thread = threading.Thread(target=self._main, name="dunnock-tower", daemon=True)
                    thread.start()
                    self._thread = thread
            return encoding

    def rows(self, crop: Crop) -> Floats:
        """[tokens, the tower's width]. This waits for them."""
        encoding = self.request(crop)
        while not encoding.done.wait(WAKE_SECONDS):
            heed_stop()
        if encoding.rows is None:
            self._held.pop(crop.digest, None)  # a later request tries again
            raise InferenceError(encoding.failure)
        return encoding.rows

    def close(self) -> None:
        """Stop the thread. No kernel may be running when the interpreter ends."""
        with self._changed:
            self._is_closing, thread = True, self._thread
            self._changed.notify()
        if thread is not None:
            thread.join()

    def _main(self) -> None:
        worker = _Worker(self.vision(), self._program)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._is_closing, _LINGER_SECONDS)
                if not self._queue or self._is_closing:
                    self._thread = None
                    break
                crop, wanted = self._queue.popleft()
            is_stopping.set(lambda wanted=wanted: self._is_closing or wanted() is None)  # type: ignore[misc]
            with suppress(Stopped):
                self._finish(crop, wanted, *_attempt(worker, crop))
        worker.close()
        machine.release_freed_memory()

    def _program(self, network: Network) -> Program:
        if id(network) not in self._programs:
            self._programs[id(network)] = self._compile(network)
            for file in self.vision().files:
                file.close()
        return self._programs[id(network)]

    def _finish(
        self, crop: Crop, wanted: weakref.ref[Encoding], rows: Floats | None, failure: str
    ) -> None:
        if (encoding := wanted()) is None:
            return
        encoding.rows, encoding.failure = rows, failure
        with self._changed:
            if rows is not None:
                self.encoded += 1
                self._recent[crop.digest] = encoding
                self._recent_bytes += rows.nbytes
            while self._recent_bytes > EMBEDDING_CACHE_BYTES and len(self._recent) > 1:
                oldest = self._recent.popitem(last=False)[1].rows
                self._recent_bytes -= 0 if oldest is None else oldest.nbytes
        encoding.done.set()


def _attempt(worker: "_Worker", crop: Crop) -> tuple[Floats | None, str]:
    """The crop's embeddings, or why there are none."""
    try:
        heed_stop()
        return worker.embed(crop), ""
    except DunnockError as error:
        return None, str(error)
    except Exception as error:
        logging.getLogger(__name__).exception("the vision tower failed")
        return None, f"the vision tower failed: {type(error).__name__}: {error}"


class _Worker:
    """What the tiles of one picture share: its resized copies, and the tower's scratch memory."""

    def __init__(self, vision: Vision, program: Callable[[Network], Program]) -> None:
        self._tower, self._program = vision.tower, program
        self._is_exact = vision.options.precision == "f32"
        self._resized = lru_cache(2)(self._resize)
        self._executors: dict[tuple[int, int], Executor] = {}

    def embed(self, crop: Crop) -> Floats:
        sizes, size, left, top = crop.view
        box = left, top, left + size.width, top + size.height
        return self._tower.embed(
            np.asarray(self._resized(crop.picture, sizes).crop(box)), self._run
        )

    def close(self) -> None:
        self._resized.cache_clear()
        self._executors.clear()

    def _resize(self, picture: Picture, sizes: tuple[Size, ...]) -> "Image":
        source = self._resized(picture, sizes[:-1]) if sizes[1:] else picture.rgb()
        heed_stop()
        return source.resize(sizes[-1], self._tower.resample)

    def _run(self, network: Network, rows: Floats, places: np.ndarray | None) -> Floats:
        if (key := (id(network), len(rows))) not in self._executors:
            if len(self._executors) == 2:  # an encoder's and a projector's
                del self._executors[next(iter(self._executors))]
            capacity = Capacity(len(rows), 1, 0, "f32" if self._is_exact else "f16")
            self._executors[key] = self._program(network).executor(capacity)
        heed_stop()
        every, zeros = np.arange(len(rows), dtype=np.int32), np.zeros(len(rows), np.int32)
        step = Step(
            tokens=zeros,
            positions=every,
            token_types=zeros,
            offsets=np.array([0, len(rows)], np.int32),
            pages=np.zeros((1, 0), np.int32),
            slots=zeros[:1],
            outputs=every,
            logits=0,
            embeddings=np.asarray(rows, np.float32),
            embedded=every,
            rope_positions=None if places is None else places.astype(np.int32),
        )
        return self._executors[key].forward(step).hidden.copy()
