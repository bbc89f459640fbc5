"""The names that a checkpoint gives its matrices, and the lists by which quantizers pick them."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import translate
from typing import NamedTuple

_LONGEST_NAME = 80  # characters, about
_MOST_REGEX_STEPS = 10**9
_MOST_CPU_S = 5  # real lists take under a second

# A pattern that can only match in one layer. A regex's bare dot could also match a digit.
_GLOB_LAYER = re.compile(r"[^\[]*\blayers\.(\d{1,9})\.[^\[]*")
_REGEX_LAYER = re.compile(r"[^(\[|?]*layers\\?\.(\d{1,9})(?:\\\.|\.)[a-z][^|]*")


@dataclass(frozen=True)
class ModuleNames:
    """Where a family keeps each part of a layer, in its checkpoints and in Transformers."""

    roots: tuple[str, ...] = ("model.", "language_model.model.", "model.language_model.")
    attention: tuple[str, ...] = ("self_attn",)
    recurrent: tuple[str, ...] = ("linear_attn",)
    dense: tuple[str, ...] = ("mlp",)
    routed: tuple[str, ...] = ("mlp.experts",)
    shared: tuple[str, ...] = ("mlp.shared_experts", "mlp.shared_expert")
    head: tuple[str, ...] = ("lm_head", "language_model.lm_head")
    gate: tuple[str, ...] = ()  # attention's output gate, if the queries' matrix does not hold it
    renamed: Mapping[str, str] = field(default_factory=dict)  # a usual matrix's other name

    def matrix(self, layer: int, parents: Iterable[str], usual: Sequence[str]) -> "Module":
        leaves = [*usual, *(self.renamed[leaf] for leaf in usual if leaf in self.renamed)]
        paths = [f"layers.{layer}.{parent}.{leaf}" for parent in parents for leaf in leaves]
        return Module([root + path for root in self.roots for path in paths], layer)

    def expert_matrix(self, layer: int, usual: Sequence[str]) -> "Module":
        """The first expert stands for all. Some checkpoints keep them in one tensor or module."""
        parents = [*self.routed, *(f"{parent}.0" for parent in self.routed)]
        fused = [f"{root}layers.{layer}.{parent}" for root in self.roots for parent in self.routed]
        return Module([*self.matrix(layer, parents, usual).names, *fused], layer, is_routed=True)


class Module(NamedTuple):
    names: Sequence[str]  # all that it may have
    layer: int | None = None
    is_routed: bool = False


class ModuleList:
    """Modules as quantizers list them: by a part of the dotted name, a glob, or `re:` a regex.

    Raises ValueError for patterns that would take too long to match.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        self._deadline_s = time.process_time() + _MOST_CPU_S
        self._parts: set[str] = set()
        self._patterns: dict[int | None, list[re.Pattern[str]]] = defaultdict(list)
        for entry in entries:
            self._check_time()
            if entry.startswith("re:"):
                self._add(_bounded(entry.removeprefix("re:")), _REGEX_LAYER, entry)
            elif "*" in entry:
                self._add(f"{translate(entry)}|{translate(f'{entry}.*')}", _GLOB_LAYER, entry)
            else:
                self._parts.add(entry.strip("."))

    def holds(self, module: Module) -> bool:
        patterns = self._patterns[None] + self._patterns[module.layer]
        for name in module.names:
            if self._parts and not self._parts.isdisjoint(_dotted_parts(name)):
                return True
            for pattern in patterns:
                if pattern.match(name):
                    return True
                self._check_time()
        return False

    def _add(self, regex: str, one_layer: re.Pattern[str], entry: str) -> None:
        found = one_layer.fullmatch(entry) if len(entry) < 4 * _LONGEST_NAME else None
        self._patterns[int(found[1]) if found else None].append(re.compile(regex))

    def _check_time(self) -> None:
        if time.process_time() > self._deadline_s:
            raise ValueError("its patterns take too long to match")


def _dotted_parts(name: str) -> Iterable[str]:
    words = name.split(".")
    return (".".join(words[i:j]) for j in range(len(words) + 1) for i in range(j))


def _bounded(regex: str) -> str:
    """A match cannot be interrupted, so its backtracking is estimated beforehand."""
    for branch in [regex] if "(" in regex else regex.split("|"):
        repeats = sum(map(branch.count, "*+{"))
        optionals = branch.count("?") - branch.count("(?")
        choices = math.prod(group.count("|") + 1 for group in branch.split("("))
        steps = math.comb(_LONGEST_NAME + repeats, repeats) * 2**optionals * choices
        if steps > _MOST_REGEX_STEPS or re.search(r"\)[*+{]", branch):
            raise ValueError(f"the pattern {regex!r:.80} may take too long to match")
    return regex
