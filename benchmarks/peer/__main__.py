"""Trains the peer as `benchmarks/turns.py` trains the product.

It reads the shape that `python -m benchmarks` gives as JSON, and prints the number of parameters.
Then, for each line of input, it trains for a turn and prints its seconds. Batches are made ahead.
"""

import ctypes
import json
import os
import sys
import time

import torch
from torch import nn

from benchmarks.peer import Shape, models
from benchmarks.peer.linear import Linear

# Options of glibc's allocator.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3


def main(shape: Shape) -> None:
    libc = ctypes.CDLL(None)
    for option in (_TRIM_THRESHOLD, _MMAP_THRESHOLD):  # Or each step would map its memory anew.
        libc.mallopt(option, 2**30)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.set_flush_denormal(True)
    Linear.by_onednn = shape.onednn
    model = models.Model(shape)
    parameters = list(model.parameters())
    loss = torch.compile(model.loss, fullgraph=True, dynamic=False, disable=not shape.compile)
    if shape.compile_encoder:
        model.encoder.compile(fullgraph=True, dynamic=False)
    adam = torch.optim.AdamW(parameters, 1e-4, fused=True)
    parts = [models.batch(shape) for _ in range(shape.batch_size // shape.at_once)]

    def step() -> None:
        for tokens, targets, places, images in parts:
            items = None if images is None else model.encoder(images)
            (loss(tokens, targets, places, items) / len(parts)).backward()
        if shape.clip_norm:
            nn.utils.clip_grad_norm_(parameters, shape.clip_norm, foreach=True)
        adam.step()
        adam.zero_grad()

    step()
    print(sum(map(torch.numel, parameters)), flush=True)
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    for _ in sys.stdin:
        began = clock()
        for _ in range(shape.turn):
            step()
        print(clock() - began, flush=True)


if __name__ == "__main__":
    main(Shape(**json.loads(sys.argv[1])))
