"""Running sums, from which the mean of tensors comes in their own dtype."""

import torch

_LOW_BITS = 32
_SIGN_BIT = -(2**63)


class Sum:
    """The sum of tensors of one shape. They come in `input_dtype`, and may be overwritten.

    `space` is where the sum is kept: `PLANES` tensors of that shape, in `input_dtype`.
    """

    PLANES = 1

    def __init__(self, *space: torch.Tensor) -> None:
        self.total = space[0]

    @staticmethod
    def input_dtype(dtype: torch.dtype) -> torch.dtype:
        raise NotImplementedError

    def start(self, values: torch.Tensor) -> None:
        self.total.copy_(values)

    def add(self, values: torch.Tensor) -> None:
        self.total.add_(values)

    def mean(self, count: int) -> torch.Tensor:
        """Return the mean in `input_dtype`. This uses the sum up."""
        raise NotImplementedError


class _FloatSum(Sum):
    @staticmethod
    def input_dtype(dtype: torch.dtype) -> torch.dtype:
        least = torch.complex64 if dtype.is_complex else torch.float32
        return dtype if dtype.itemsize >= least.itemsize else least

    def mean(self, count: int) -> torch.Tensor:
        return self.total.div_(float(count))


class _BoolSum(Sum):
    """True wherever any is, which is what SpeechBrain's average becomes in a model."""

    @staticmethod
    def input_dtype(dtype: torch.dtype) -> torch.dtype:
        return dtype

    def mean(self, count: int) -> torch.Tensor:
        return self.total


class _IntegerSum(Sum):
    """Exact, and rounded toward zero, as SpeechBrain's average is on its way into a model."""

    @staticmethod
    def input_dtype(dtype: torch.dtype) -> torch.dtype:
        return torch.int64

    def mean(self, count: int) -> torch.Tensor:
        return self.total.div_(count, rounding_mode="trunc")


class _LongSum(_IntegerSum):
    """A sum of 64-bit integers needs more bits, so their halves are summed apart."""

    PLANES = 3

    def __init__(self, *space: torch.Tensor) -> None:
        self.total, self._low, self._spare = space

    def start(self, values: torch.Tensor) -> None:
        self.total.zero_()
        self._low.zero_()
        self.add(values)

    def add(self, values: torch.Tensor) -> None:
        self._low += torch.bitwise_and(values, 2**_LOW_BITS - 1, out=self._spare)
        self.total += self._to_high_half(values)

    def mean(self, count: int) -> torch.Tensor:
        # Long division, with each half as a digit.
        torch.remainder(self.total, count, out=self._spare)
        self._low += self._spare.mul_(2**_LOW_BITS)
        self.total.floor_divide_(count).mul_(2**_LOW_BITS)
        torch.remainder(self._low, count, out=self._spare)
        self.total += self._low.floor_divide_(count)
        return self._round(self.total, remainder=self._spare)

    def _to_high_half(self, values: torch.Tensor) -> torch.Tensor:
        return values.bitwise_right_shift_(_LOW_BITS)

    def _round(self, floor: torch.Tensor, remainder: torch.Tensor) -> torch.Tensor:
        is_negative = torch.clamp(floor, -1, 0, out=self._low).neg_()
        return floor.add_(remainder.sign_().mul_(is_negative))


class _UnsignedLongSum(_LongSum):
    """torch has no arithmetic for uint64. As int64 with the top bit flipped, the order holds."""

    def _to_high_half(self, values: torch.Tensor) -> torch.Tensor:
        return super()._to_high_half(values.bitwise_xor_(_SIGN_BIT))

    def _round(self, floor: torch.Tensor, remainder: torch.Tensor) -> torch.Tensor:
        return floor.bitwise_xor_(_SIGN_BIT)


def sum_class(dtype: torch.dtype) -> type[Sum]:
    if dtype.is_floating_point or dtype.is_complex:
        return _FloatSum
    special = {torch.bool: _BoolSum, torch.int64: _LongSum, torch.uint64: _UnsignedLongSum}
    return special.get(dtype, _IntegerSum)
