"""Launch commands, as a plan's summary holds them."""

from typing import Annotated

from msgspec import Meta

from kvreplay.evaluate.summary import Figures


class LaunchCommand(Figures, frozen=True, kw_only=True):
    role: Annotated[str, Meta(description="colocated, prefill, decode or router.")]
    purpose: str
    line: str


class Launch(Figures, frozen=True, kw_only=True):
    release: Annotated[str, Meta(description="Those whose flags these are.")]
    commands: list[LaunchCommand]
    not_expressed: list[str]
