"""The conversations that a Responses server stored. They can be large, so they go to disk."""

import json
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sqlite3 import Connection


class ResponseStore:
    """Each response holds only its own messages, and the row of the one that it went on from."""

    @cached_property
    def _table(self) -> "Connection":
        import sqlite3

        table = sqlite3.connect("")  # a private file, which has no name and goes when it is closed
        table.execute("CREATE TABLE responses (id TEXT, before INTEGER, messages TEXT)")
        table.execute("CREATE INDEX by_id ON responses (id)")
        return table

    def add(self, name: Any, previous: Any, messages: list[Any]) -> None:
        values = ascii(str(name)), self._row(previous), json.dumps(messages, default=str)
        self._table.execute("INSERT INTO responses VALUES (?, ?, ?)", values)

    def messages_up_to(self, name: Any) -> list[Any] | None:
        """The conversation up to that response, or None if it was never added."""
        row, turns = self._row(name), []
        while row is not None:
            query = "SELECT before, messages FROM responses WHERE rowid = ?"
            row, messages = self._table.execute(query, (row,)).fetchone()
            turns.append(json.loads(messages))
        return [message for turn in reversed(turns) for message in turn] if turns else None

    def close(self) -> None:
        if "_table" in vars(self):
            self._table.close()

    def _row(self, name: Any) -> int | None:
        query = "SELECT max(rowid) FROM responses WHERE id = ?"
        row: int | None = self._table.execute(query, (ascii(str(name)),)).fetchone()[0]
        return row
