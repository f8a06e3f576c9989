"""Commands with large arrays, on their way to the engine."""

import threading
from multiprocessing import Pipe

import numpy as np
import torch

from manylora.engine import messages
from manylora.runner.copies import upload_in_pieces


def test_pixels_arrive_whole_outside_the_pickle():
    pixels = np.random.default_rng(0).random((900, 700), np.float32)
    arrays = (pixels, pixels.T, pixels[:2])
    packed = messages.pack(arrays)
    assert len(packed.pickled) < 10_000
    ours, theirs = Pipe()
    threading.Thread(target=messages.write, args=[ours, packed]).start()
    for sent, received in zip(arrays, messages.read(theirs), strict=True):
        assert np.array_equal(sent, upload_in_pieces(received, torch.device("cpu")))
