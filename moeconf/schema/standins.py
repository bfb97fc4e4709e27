"""Stand-ins for numbers, lists and other values, which turn what a rule does into questions.

None of them inherits from the type that it stands for, since built-in functions would then read a
made-up value unnoticed. `__class__` makes `isinstance` answer as it would for the real value.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from moeconf.config.typecheck import Choice, ListOf, MappingOf, Number, Record, Shape, TupleOf
from moeconf.schema.paths import Path, Question, Test, Unrecordable

USUAL_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32, 64, 128, 256)
"""A schema cannot compare two fields, but it can compare one with each of these in the other."""

Operator = Callable[[Any, Any], Any]


class StandIn:
    """A value of which only the type is known. It prints as a blank, which is fine for messages."""

    def __init__(self, path: Path, kind: type) -> None:
        self._path, self._kind = path, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def __getattr__(self, name: str) -> Any:
        raise Unrecordable

    def __bool__(self) -> bool:
        return self._path.guess()

    def __eq__(self, other: object) -> bool:
        return other is not None and self._path.guess()

    def __format__(self, spec: str) -> str:
        return "_"

    def __repr__(self) -> str:
        return "_"


class Present(StandIn):
    """A nested dataclass."""

    def __bool__(self) -> bool:
        return True


def _arithmetic(function: Operator) -> tuple[Operator, Operator]:
    def apply(path: Path, left: Any, right: Any) -> Any:
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            raise Unrecordable
        left, right = _settled(left), _settled(right)
        if function is operator.mod:
            return _remainder(path, left, right)
        if not (isinstance(left, StandIn) or isinstance(right, StandIn)):
            return function(left, right)
        if function in (operator.mul, operator.floordiv) and isinstance(left, int) and _one(right):
            return left
        if function is operator.mul and _one(left):
            return right
        whole = isinstance(left, int) and isinstance(right, int)
        return Quantity(path, int if whole and function is not operator.truediv else float)

    return (
        lambda self, other: apply(self._path, self, other),
        lambda self, other: apply(self._path, other, self),
    )


def _one(value: Any) -> bool:
    return type(value) is int and value == 1


class Quantity(StandIn):
    """A number between two bounds: a field's, or without `field` one that was worked out."""

    def __init__(
        self,
        path: Path,
        kind: type,
        field: str | None = None,
        low: float = -math.inf,
        high: float = math.inf,
    ) -> None:
        super().__init__(path, kind)
        self._field, self._low, self._high = field, low, high
        self._multiple_of: dict[int, bool] = {}

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __mod__, __rmod__ = _arithmetic(operator.mod)

    def __neg__(self) -> Any:
        return self * -1

    def __index__(self) -> int:
        if type(value := _settled(self)) is not int:
            raise Unrecordable
        return value

    def bit_length(self) -> "Quantity":
        return Quantity(self._path, int, low=0, high=64 if self._field else math.inf)

    def __bool__(self) -> bool:
        return self != 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | float) and self._compare(operator.eq, other)

    def __ge__(self, other: Any) -> bool:
        return self._compare(operator.ge, other)

    def __gt__(self, other: Any) -> bool:
        return self._compare(operator.gt, other)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def _compare(self, function: Operator, other: Any) -> bool:
        if other is self:
            return function is not operator.gt
        if isinstance(other := _settled(other), Quantity):
            if self._low == self._high:
                return bool(function(self._low, other))
            if self._field is None or isinstance(other := other._usual(), Quantity):
                return self._path.guess()
        if function is operator.eq:
            return self._equals(other)
        if self._kind is int:
            least = math.floor(other) + 1 if function is operator.gt else math.ceil(other)
            return self._reaches(">=", least, below=least - 1)
        if function is operator.gt:
            return self._reaches(">", other, below=other)
        return self._reaches(">=", other, below=math.nextafter(other, -math.inf))

    def _equals(self, value: float) -> bool:
        if not self._low <= value <= self._high or value != self._kind(value):
            return False
        if any((value % divisor == 0) != even for divisor, even in self._multiple_of.items()):
            return False
        if self._low == self._high or self._ask("==", self._kind(value)):
            self._low = self._high = value
            return True
        if value == self._low:
            self._low = self._after(value)
        return False

    def _reaches(self, test: Test, bound: float, below: float) -> bool:
        """Whether the number passes `test`, which `below` is the largest number to fail."""
        if self._low > below or (self._high > below and self._ask(test, bound)):
            self._low = max(self._low, self._after(below))
            return True
        self._high = min(self._high, below)
        return False

    def _after(self, value: float) -> float:
        return value + 1 if self._kind is int else math.nextafter(value, math.inf)

    def _ask(self, test: Test, operand: float) -> bool:
        if self._field is None:
            return self._path.guess()
        return bool(self._path.ask(Question(self._field, test, operand)))

    def _usual(self) -> Any:
        """The number itself on the paths where it is a usual size, and else the stand-in."""
        if self._field and self._kind is int:
            return next((size for size in USUAL_SIZES if self == size), self)
        return self


class Remainder(Quantity):
    """What is left of a field after division by a constant."""

    def __init__(self, whole: Quantity, divisor: int) -> None:
        super().__init__(whole._path, int, low=0, high=divisor - 1)
        self._whole, self._divisor = whole, divisor

    def _ask(self, test: Test, operand: float) -> bool:
        if (test, operand) in (("==", 0), (">=", 1)):
            even = self._whole._ask("multiple of", self._divisor)
            self._whole._multiple_of[self._divisor] = even
            return even == (test == "==")
        return self._path.guess()


def _settled(value: Any) -> Any:
    """The number that the answers so far leave as the only one, and else `value`."""
    if isinstance(value, Quantity) and value._low == value._high:
        return value._kind(value._low)
    return value


def _remainder(path: Path, whole: Any, divisor: Any) -> Any:
    if not (isinstance(whole, int) and isinstance(divisor, int)):
        raise Unrecordable
    if whole is divisor:
        return 0
    if isinstance(divisor, Quantity) and (type(whole) is int or whole._field):
        divisor = divisor._usual()
    if isinstance(divisor, Quantity) or divisor < 1:
        return Quantity(path, int)
    return Remainder(whole, divisor) if isinstance(whole, Quantity) else whole % divisor


class Entries(StandIn):
    """A field's list."""

    def __init__(self, path: Path, field: str, item: Shape) -> None:
        super().__init__(path, list)
        self._field, self._item = field, item
        self._held: dict[Any, bool] = {}
        self._whole: list[Any] | None = None

    def __bool__(self) -> bool:
        if self._whole is None and not any(self._held.values()):
            self._whole = [] if self._path.ask(Question(self._field, "empty")) else None
        return self._whole != []

    def __contains__(self, entry: Any) -> bool:
        if type(entry) not in (str, int):
            raise Unrecordable
        if self._whole is not None:
            return entry in self._whole
        self._held[entry] = bool(self._path.ask(Question(self._field, "holds", entry)))
        return self._held[entry]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list) and self._spelt_out() == other

    def __iter__(self) -> Iterator[Any]:
        return iter(self._spelt_out())

    def __len__(self) -> int:
        return len(self._spelt_out())

    def _spelt_out(self) -> list[Any]:
        """The list itself, on the paths where it is empty or has a single choice."""
        if self and self._whole is None and isinstance(self._item, Choice):
            for choice in self._item.choices:
                fits = all(held == (entry == choice) for entry, held in self._held.items())
                if fits and self._path.ask(Question(self._field, "==", (choice,))):
                    self._whole = [choice]
                    break
        if self._whole is None:
            raise Unrecordable
        return self._whole


def stand_in(path: Path, field: str, shape: Shape) -> StandIn:
    match shape:
        case Number():
            number = Quantity(path, int if shape.whole else float, field)
            ge, gt, le, _ = shape.bounds
            if ge is not None:
                number._low = ge
            else:
                number._low = -math.inf if gt is None else number._after(gt)
            number._high = math.inf if le is None else le
            return number
        case ListOf():
            return Entries(path, field, shape.item)
        case Record():
            return Present(path, shape.cls)
        case TupleOf():
            return StandIn(path, tuple)
        case MappingOf():
            return StandIn(path, dict)
    if getattr(shape, "kind", None) is str:
        return StandIn(path, str)
    raise Unrecordable
