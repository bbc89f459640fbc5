"""Everything that the library raises on purpose."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class KvreplayError(Exception):
    """The base of every error. The command line prints it and exits with status 1."""


class UsageError(KvreplayError):
    """An option is unknown, malformed or at odds with another. Exit status 2."""


class UnknownNameError(UsageError):
    """A name is in no table. Its arguments are what is wrong, and the names to choose from."""

    def __str__(self) -> str:
        return "{} Choose from: {}".format(*self.args)


class MismatchError(UsageError):
    """Options that are each valid do not suit this cluster. In a sweep, only that point fails."""


class DataError(KvreplayError):
    """A file cannot be read or written, or holds something that it should not."""


class UnknownFormatError(DataError):
    """A file is in no format of trace, so it may be something else."""


class DeploymentError(KvreplayError):
    """The model cannot run on these GPUs in this way."""


class PluginError(KvreplayError):
    """A user's class raised an exception or gave an illegal answer."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UnknownNameError:
    """The error for a name that is not in a table, with the nearest one that is."""
    names = sorted(known)
    nearest = get_close_matches(name.lower(), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UnknownNameError(f"unknown {kind} {name!r}.{hint}", ", ".join(names))


class CallError(UsageError, ValueError):
    """A plug-in or a driver gave the cluster a wrong argument."""


@contextmanager
def errors_about(subject: str) -> Iterator[None]:
    """Our errors in the block begin with the subject, unless it is empty."""
    try:
        yield
    except KvreplayError as error:
        if subject:
            error.args = (f"{subject}: {error.args[0]}", *error.args[1:])
        raise
