"""A set of op ids that takes a bit for each, where they lie close together."""

from collections.abc import Iterable, Iterator, MutableSet

_WORD_BITS = 512


class IdSet(MutableSet[int]):
    """Iterates in rising order."""

    def __init__(self, ids: Iterable[int] = ()) -> None:
        self._words: dict[int, int] = {}
        for number in ids:
            self.add(number)

    def __contains__(self, number: object) -> bool:
        if not isinstance(number, int):
            return False
        word, bit = divmod(number, _WORD_BITS)
        return bool(self._words.get(word, 0) >> bit & 1)

    def __iter__(self) -> Iterator[int]:
        for word, bits in sorted(self._words.items()):
            while bits:
                lowest = bits & -bits
                yield word * _WORD_BITS + lowest.bit_length() - 1
                bits ^= lowest

    def __len__(self) -> int:
        return sum(bits.bit_count() for bits in self._words.values())

    def __bool__(self) -> bool:
        return bool(self._words)

    def add(self, number: int) -> None:
        word, bit = divmod(number, _WORD_BITS)
        self._words[word] = self._words.get(word, 0) | 1 << bit

    def discard(self, number: int) -> None:
        word, bit = divmod(number, _WORD_BITS)
        if bits := self._words.get(word, 0) & ~(1 << bit):
            self._words[word] = bits
        else:
            self._words.pop(word, None)

    def below(self, limit: int) -> "IdSet":
        last, bit = divmod(limit, _WORD_BITS)
        result = IdSet()
        result._words = {word: bits for word, bits in self._words.items() if word < last}
        if bits := self._words.get(last, 0) & ((1 << bit) - 1):
            result._words[last] = bits
        return result
