"""The rounding of float64 arithmetic, in int64, since TensorRT has no float64.

The frameworks work out a resized side in float64. Where the exact side lies on the border between two sizes, the
last bit decides: torchvision's 1333 often becomes 1332. Rounding does not depend on the exponent, so a number here
is only its significand, an integer from 2**52 to 2**53. Whole numbers are from 1 to 2**17 - 1.
"""

from rpnkit.export.end_to_end.tensors import Tensor

_ONE = 1 << 52
_WHOLE_BITS = 17
_DIGIT_BITS = (9, 9, 9, 9, 9, 7)  # 52 in all; a remainder shifted by 9 still fits in int64


def significand(whole: Tensor) -> Tensor:
    return _left_aligned(whole) * (1 << 53 - _WHOLE_BITS)


def divide(dividend: Tensor, divisor: Tensor) -> Tensor:
    """Long division of two significands, rounded to the nearest. A quotient is never halfway between two."""
    remainder = dividend * (dividend < divisor).choose(2, 1) - divisor
    quotient = dividend.builder.tensor(1)
    for bits in _DIGIT_BITS:
        remainder = remainder * (1 << bits)
        digit = remainder // divisor
        remainder = remainder - digit * divisor
        quotient = quotient * (1 << bits) + digit
    return quotient + (remainder * 2 > divisor).choose(1, 0)


def multiply(number: Tensor, whole: Tensor) -> Tensor:
    """A significand times a whole number, rounded to the nearest, and to the even one from halfway."""
    # 1. The product has 69 or 70 bits, so it is held as high * base + low.
    base, factor = 1 << _WHOLE_BITS, _left_aligned(whole)
    lower_product = number % base * factor
    high, low = number // base * factor + lower_product // base, lower_product % base
    # 2. Bring 53 bits into the high part.
    shift = (high < _ONE).choose(2, 1)
    high, low = high * shift + low * shift // base, low * shift % base
    # 3. Adding the last kept bit tips a low part of exactly one half upward if that bit is odd.
    return high + (low + high % 2 > base // 2).choose(1, 0)


def falls_short(number: Tensor) -> Tensor:
    """Whether a result that should be a whole number, or one and a half, came out just below that.

    The exact value's low bits are all zero, and the result is at most a few steps from it.
    """
    return number % 1024 > 512


def _left_aligned(whole: Tensor) -> Tensor:
    """Doubled until it has 17 bits."""
    for bits in (16, 8, 4, 2, 1):
        whole = whole * (whole < 1 << _WHOLE_BITS - bits).choose(1 << bits, 1)
    return whole
