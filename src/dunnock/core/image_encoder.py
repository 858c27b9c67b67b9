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
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from dunnock import machine
from dunnock.core.executor import Capacity, Executor, Program, Step
from dunnock.core.vision import Vision, without_folders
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
        self._lingers = True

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
                    self._thread, self._lingers = thread, True
            return encoding

    def rows(self, crop: Crop) -> Floats:
        """[tokens, the tower's width]. This waits for them."""
        encoding = self.request(crop)
        while not encoding.done.wait(WAKE_SECONDS):
            heed_stop()
        if encoding.rows is None:
            raise InferenceError(encoding.failure)
        return encoding.rows

    def join(self) -> None:
        """Wait for the thread, which ends once nobody holds an unfinished encoding.

        No kernel may be running when the interpreter ends.
        """
        with self._changed:
            self._lingers, thread = False, self._thread
            self._changed.notify()
        if thread is not None:
            thread.join()

    def _main(self) -> None:
        worker = _Worker(self.vision(), self._program)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or not self._lingers, _LINGER_SECONDS)
                if not self._queue:
                    self._thread = None
                    break
                crop, wanted = self._queue.popleft()
            is_stopping.set(partial(_is_dropped, wanted))
            with suppress(Stopped):
                self._finish(crop, wanted, *worker.attempt(crop))
        del worker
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
            else:
                del self._held[crop.digest]  # a later request tries again
            while self._recent_bytes > EMBEDDING_CACHE_BYTES and len(self._recent) > 1:
                oldest = self._recent.popitem(last=False)[1].rows
                self._recent_bytes -= 0 if oldest is None else oldest.nbytes
        encoding.done.set()


def _is_dropped(wanted: weakref.ref[Encoding]) -> bool:
    return wanted() is None


class _Worker:
    """What the tiles of one picture share: its resized copies, and the tower's scratch memory."""

    def __init__(self, vision: Vision, program: Callable[[Network], Program]) -> None:
        self._vision, self._program = vision, program
        self._resized: dict[tuple[bytes, tuple[Size, ...]], Image] = {}
        self._executors: dict[tuple[int, int], Executor] = {}

    def attempt(self, crop: Crop) -> tuple[Floats | None, str]:
        """The crop's embeddings, or why there are none."""
        sizes, size, left, top = crop.view
        try:
            heed_stop()
            image = self._resize(crop.picture, sizes)
            pixels = np.asarray(image.crop((left, top, left + size.width, top + size.height)))
            return self._vision.tower.embed(pixels, self._run), ""
        except Exception as error:
            logging.getLogger(__name__).exception("the vision tower failed")
            cause = (
                str(error)
                if isinstance(error, DunnockError)
                else f"{type(error).__name__}: {error}"
            )
            paths = (file.path for file in self._vision.files)
            return None, f"the vision tower failed: {without_folders(cause, paths)}"

    def _resize(self, picture: Picture, sizes: tuple[Size, ...]) -> "Image":
        if (key := (picture.digest, sizes)) not in self._resized:
            source = self._resize(picture, sizes[:-1]) if sizes[1:] else picture.rgb()
            heed_stop()
            self._resized = {key: source.resize(sizes[-1], self._vision.tower.resample)}
        return self._resized[key]

    def _run(self, network: Network, rows: Floats, places: np.ndarray | None) -> Floats:
        if (key := (id(network), len(rows))) not in self._executors:
            if len(self._executors) == 2:  # an encoder's and a projector's
                del self._executors[next(iter(self._executors))]
            is_exact = self._vision.options.precision == "f32"
            capacity = Capacity(len(rows), 1, 0, "f32" if is_exact else "f16")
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
