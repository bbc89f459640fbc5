"""How the GPUs are divided into replicas."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeVar

from kvreplay.config.options import PD_ROLES
from kvreplay.errors import DeploymentError, UsageError, unknown_name
from kvreplay.words.formatting import first_few
from kvreplay.words.notices import Notice, notice

_SPLIT = re.compile(r"([1-9]\d{0,4})p([1-9]\d{0,4})d(-conditional)?")
Amount = TypeVar("Amount", int, Fraction)
_FAMILIES = ("colocated", "pd", "conditional", "none")


class Layout(NamedTuple):
    prefill: int  # replicas; these decode too where `decode` is 0
    decode: int = 0
    conditional: bool = False

    @property
    def name(self) -> str:
        if self.decode == 0:
            return "colocated"
        split = f"{self.prefill}p{self.decode}d"
        return f"{split}-conditional" if self.conditional else split

    @property
    def roles(self) -> tuple[str, ...]:
        return PD_ROLES if self.decode else ("colocated",)

    @property
    def kind(self) -> str:
        return "conditional" if self.conditional else "pd" if self.decode else "colocated"

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of replicas in each pool."""
        return (self.prefill, self.decode) if self.decode else (self.prefill,)

    def total(self, each: Sequence[Amount]) -> Amount:
        """Sum an amount, such as GPUs or a price. `each` has it for one replica of each pool."""
        return self.prefill * each[0] + self.decode * each[-1]


def check_layouts(names: Iterable[str]) -> list[str]:
    names = list(dict.fromkeys(name.strip().lower() for name in names))
    for name in names:
        if name not in _FAMILIES and not _SPLIT.fullmatch(name):
            raise unknown_name("--layout", name, [*_FAMILIES, "3p5d", "3p5d-conditional"])
    if "none" in names and len(names) > 1:
        raise UsageError("--layout none cannot go with another layout")
    return names


def _splits(gpus: int, prefill_gpus: int, decode_gpus: int, conditional: bool) -> list[Layout]:
    """Every PD split that leaves no room for one more replica."""
    layouts = [
        Layout(prefill, (gpus - prefill * prefill_gpus) // decode_gpus, conditional)
        for prefill in range(1, (gpus - decode_gpus) // prefill_gpus + 1)
    ]
    return [one for one in layouts if gpus - one.total((prefill_gpus, decode_gpus)) < prefill_gpus]


def expand(
    names: Sequence[str], gpus: int, each: Mapping[str, int]
) -> tuple[list[Layout], list[Notice]]:
    """The layouts that checked names stand for. `each` has the GPUs of a replica, by its role."""

    def used_by(layout: Layout) -> int:
        return layout.total([each[role] for role in layout.roles])

    layouts, notices = list[Layout](), []
    for name in names or ("colocated", "pd"):
        if name == "colocated":
            found = [Layout(max(1, gpus // each[name]))]
        elif match := _SPLIT.fullmatch(name):
            found = [Layout(int(match[1]), int(match[2]), bool(match[3]))]
        else:
            found = _splits(gpus, each["prefill"], each["decode"], name == "conditional")
        if (needed := used_by(first := found[0] if found else Layout(1, 1))) <= gpus:
            layouts += [layout for layout in found if layout not in layouts]
        elif names or name == "colocated":
            size = max(each[role] for role in first.roles)
            raise DeploymentError(
                f"--layout {name} needs {needed} GPUs with replicas of {size}, and --gpus is {gpus}"
            )
        else:
            notices.append(notice("pd_skipped", gpus=needed))
    if uses := [f"{one.name} uses {used_by(one)}" for one in layouts if used_by(one) < gpus]:
        notices.append(notice("gpus_left_idle", gpus=gpus, uses=first_few(uses, 4)))
    return layouts, notices
