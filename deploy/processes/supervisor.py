"""Keep processes running, and their logs small."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress

from fewfed.deploy.processes.group import ProcessGroup

_RESTART_S = 10  # at the soonest, after the last start
_STREAK, _LATER_RESTART_S = 8, 60  # a revoked device would otherwise keep a core busy
_LOG_BYTES = 1_000_000


class Supervisor:
    def __init__(self, group: ProcessGroup, variables: Mapping[str, str], say: Callable[[str], None]) -> None:
        self._group, self._variables, self._say = group, variables, say
        self._teams: dict[str, Mapping[str, list[str]]] = {}
        self._started: dict[str, float] = {}
        self._streaks: Counter[str] = Counter()  # of short lives

    def start(self, commands: Mapping[str, list[str]]) -> None:
        """Processes that are restarted together. They go by the first one's name."""
        team = next(iter(commands))
        self._teams[team], self._started[team] = commands, time.monotonic()
        for name, command in commands.items():
            self._group.start(name, command, self._variables)

    def stop(self, team: str) -> None:
        for name in self._teams.get(team, ()):
            self._group.stop(name)

    def look(self) -> None:
        """Restart whatever has ended."""
        for team, commands in self._teams.items():
            for name in commands:
                status, log = self._group.children[name].poll(), self._group.log(name)
                with suppress(OSError):
                    if log.stat().st_size > _LOG_BYTES:
                        shutil.copyfile(log, log.with_suffix(".old"))
                        os.truncate(log, 0)
                age_s = time.monotonic() - self._started[team]
                pause_s = _RESTART_S if self._streaks[team] < _STREAK else _LATER_RESTART_S
                if status is not None and age_s > pause_s:
                    self._streaks[team] = self._streaks[team] + 1 if age_s < 2 * _LATER_RESTART_S else 0
                    self._say(f"The {name} ended with status {status}, and is restarted. See {log}.")
                    self.stop(team)
                    self.start(commands)
