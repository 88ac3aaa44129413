"""Compile the kernels ahead of time, as when building an image: python -m pulsecast.codec"""

from pulsecast.codec.patch.frames import warm_up

if __name__ == "__main__":
    warm_up(["BF16", "F32", "U8"])  # one dtype of each lane width
