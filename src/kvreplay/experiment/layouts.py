"""How the GPUs are divided into replicas."""

import re
from typing import NamedTuple

from kvreplay.errors import DeploymentError, UsageError, unknown_name
from kvreplay.experiment.options import PD_ROLES
from kvreplay.words.formatting import first_few

_SPLIT = re.compile(r"([1-9]\d{0,4})p([1-9]\d{0,4})d(-conditional)?")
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


class ReplicaGpus(NamedTuple):
    colocated: int
    prefill: int
    decode: int

    def used_by(self, layout: Layout) -> int:
        if layout.decode == 0:
            return layout.prefill * self.colocated
        return layout.prefill * self.prefill + layout.decode * self.decode


def check_layouts(names: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip().lower() for name in names))
    for name in names:
        if name not in _FAMILIES and not _SPLIT.fullmatch(name):
            raise unknown_name("--layout", name, [*_FAMILIES, "3p5d", "3p5d-conditional"])
    if "none" in names and len(names) > 1:
        raise UsageError("--layout none cannot go with another layout")
    return names


def splits(gpus: int, each: ReplicaGpus, conditional: bool = False) -> list[Layout]:
    """Every PD split that leaves no room for one more replica."""
    layouts = [
        Layout(prefill, (gpus - prefill * each.prefill) // each.decode, conditional)
        for prefill in range(1, (gpus - each.decode) // each.prefill + 1)
    ]
    return [layout for layout in layouts if gpus - each.used_by(layout) < each.prefill]


def expand(names: tuple[str, ...], gpus: int, each: ReplicaGpus) -> tuple[list[Layout], list[str]]:
    """The layouts that checked names stand for, and warnings. No names means the default."""
    layouts: list[Layout] = []
    warnings = []
    for name in names or ("colocated", "pd"):
        if name == "colocated":
            found = [Layout(max(1, gpus // each.colocated))]
        elif match := _SPLIT.fullmatch(name):
            found = [Layout(int(match[1]), int(match[2]), bool(match[3]))]
        else:
            found = splits(gpus, each, name == "conditional") or [Layout(1, 1)]
        needed = each.used_by(found[0])
        if needed <= gpus:
            layouts += [layout for layout in found if layout not in layouts]
        elif names or name == "colocated":
            size = each.colocated if name == "colocated" else max(each.prefill, each.decode)
            raise DeploymentError(
                f"--layout {name} needs {needed} GPUs with replicas of {size}, and --gpus is {gpus}"
            )
        else:
            warnings.append(f"PD is skipped: it needs two replicas, which is --gpus {needed}")
    if fewer := [layout for layout in layouts if each.used_by(layout) < gpus]:
        uses = [f"{layout.name} uses {each.used_by(layout)}" for layout in fewer]
        warnings.append(f"of the {gpus} GPUs, {first_few(uses, 4)}")
    return layouts, warnings
