"""Launch commands, as a plan's summary holds them."""

from typing import Annotated

from msgspec import Meta, field

from kvreplay.evaluate.summary import Figures


class LaunchCommand(Figures, frozen=True, kw_only=True):
    role: Annotated[str, Meta(description="colocated, prefill, decode, router or client.")]
    purpose: str
    line: str


class Launch(Figures, frozen=True, kw_only=True):
    release: Annotated[str, Meta(description="Those whose flags these are.")]
    commands: list[LaunchCommand]
    manifest: Annotated[str | None, Meta(description="YAML, for a stack on Kubernetes.")] = None
    needs: Annotated[list[str], Meta(description="What the user must provide.")] = field(
        default_factory=list
    )
    not_expressed: Annotated[list[str], Meta(description="Only in plans that 0.2.0 saved.")] = (
        field(default_factory=list)
    )

    def remarks(self) -> list[str]:
        return [*self.needs, *(f"Not expressed: {each}" for each in self.not_expressed)]
