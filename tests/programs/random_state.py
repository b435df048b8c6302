"""Has drawn from OpenSSL's generator and Python's. For each line on stdin it prints a draw from each, and a digest of its memory.

A forked child that never starts CUDA draws from OpenSSL too. The hook is the recipe in the manual, which is its argument.
"""

import ctypes
import hashlib
import os
import random
import ssl
import sys

ssl.RAND_bytes(8)
asks, answers = os.pipe(), os.pipe()
if os.fork() == 0:
    os.close(asks[1])
    while os.read(asks[0], 1):
        os.write(answers[1], ssl.RAND_bytes(8))
    os._exit(0)


def from_child():
    os.write(asks[1], b"?")
    return os.read(answers[0], 8)


from_child()
exec(sys.argv[1])  # noqa: S102
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
memory = bytearray(os.urandom(5 << 20) + bytes(3 << 20) + os.urandom(12345))
for _ in sys.stdin:
    draws = [ssl.RAND_bytes(8), from_child(), random.randbytes(8), hashlib.sha256(memory).digest()]
    print(*(draw.hex() for draw in draws), flush=True)
