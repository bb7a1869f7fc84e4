"""Counter-based random numbers for loop bodies, analyzed and compiled like the user's helper functions."""


def _mix_bits(bits: int) -> int:
    # A 32-bit xorshift-multiply hash. The multipliers have 31 bits, so no product overflows int64.
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    bits = ((bits ^ (bits >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return bits ^ (bits >> 15)


def _hash_combine(state: int, key: int) -> int:
    return _mix_bits((_mix_bits(state ^ (key & 0xFFFFFFFF)) + (key >> 32) + 0x9E3779B9) & 0xFFFFFFFF)


def uniform(seed: int, first: int = 0, second: int = 0) -> float:
    """Return a pseudorandom number in [0, 1) that depends only on the integer arguments.

    Use distinct arguments for each sample, such as the pass number and the loop indices.
    """
    return _hash_combine(_hash_combine(_hash_combine(0, seed), first), second) / 4294967296.0
