"""A board's power sensor, and its joules so far. Paths are under `system`, so that tests can fake them."""

import logging
import math
import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

_INPUT_RAILS = ("VDD_IN", "5V_IN", "POM_5V_IN")  # each feeds all the others of its module
_AGX_ORIN_RAILS = ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0")  # the third feeds its fourth
_CHIPS = {
    "brcm,bcm2711": "pi4",
    "brcm,bcm2712": "pi5",
    "nvidia,tegra186": "tx2",
    "nvidia,tegra234": "orin",
    "raspberrypi,model-zero-2-w": "zero2",
}
_PERMISSION = "make its files under /sys readable by the device's user"
_DEFAULT_SHUNT_OHMS = 0.01  # the driver's

Watts = Callable[[], float]
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sensor:
    source: str
    coverage: str
    read: Callable[[], float]  # watts, or joules so far if it is `cumulative`
    remedy: str = _PERMISSION
    period_s: float = 0.1
    cumulative: bool = False
    doubt: str | None = None  # why its readings may be wrong, and what to do


def find_sensor(system: Path) -> Sensor | None:
    """The one that covers most. It may yet prove unreadable."""
    try:
        return _supply_line(system) or _jetson(system) or _pi5(system) or _rapl(system)
    except OSError as error:
        return Sensor("unknown", "nothing", partial(_fail, error))


def vcgencmd(system: Path, command: str) -> str:
    arguments = system / "usr/bin/vcgencmd", command
    try:
        return subprocess.check_output(arguments, text=True, timeout=5, stderr=subprocess.DEVNULL)
    except subprocess.SubprocessError as error:
        raise OSError(f"vcgencmd {command} failed") from error


def board_of(system: Path) -> str | None:
    tree = system / "proc/device-tree/compatible"
    names = tree.read_text().split("\0") if tree.exists() else []
    return next((_CHIPS[name] for name in names if name in _CHIPS), None)


def number_in(path: Path) -> float:
    """Some drivers write a unit after it. An offline one fails with EAGAIN, which only os.read raises."""
    with path.open("rb") as file:
        return float(os.read(file.fileno(), 64).strip().partition(b" ")[0])


def _supply_line(system: Path) -> Sensor | None:
    for name in sorted(system.glob("sys/class/hwmon/hwmon*/name")):
        if (chip := name.read_text().strip()) in ("ina219", "ina226"):
            shunt = name.with_name("shunt_resistor")
            ohms = number_in(shunt) / 1e6 if shunt.exists() else _DEFAULT_SHUNT_OHMS
            doubt = (
                "That is the driver's default, and a 0.1 ohm shunt would read ten times too high. If yours "
                "differs, set shunt_resistor at each boot, with the udev rule in docs/meters.md."
            )
            coverage = f"the supply line, for a shunt of {ohms:g} ohm"
            watts = _product(1e-6, name.with_name("power1_input"))
            remedy = "check its wiring and its I2C address"
            return Sensor(chip, coverage, watts, remedy, doubt=doubt if ohms == _DEFAULT_SHUNT_OHMS else None)
    return None


def _jetson(system: Path) -> Sensor | None:
    rails = {name: watts for name, watts in _jetson_rails(system / "sys/bus/i2c/drivers") if name != "NC"}
    remedy = f"{_PERMISSION}, as a kit's service does at each start"
    if total := next((name for name in _INPUT_RAILS if name in rails), None):
        return Sensor("ina3221", "the module's input", rails[total], remedy)
    if set(_AGX_ORIN_RAILS) <= rails.keys():
        rails = {name: rails[name] for name in _AGX_ORIN_RAILS}
    if not rails:
        return None
    return Sensor("ina3221", "the module's rails", lambda: sum(read() for read in rails.values()), remedy)


def _jetson_rails(drivers: Path) -> Iterator[tuple[str, Watts]]:
    for label in sorted(drivers.glob("ina3221x/*/iio*/rail_name_[012]")):
        yield label.read_text().strip(), _product(1e-3, label.with_name(f"in_power{label.name[-1]}_input"))
    for label in sorted(drivers.glob("ina3221/*/hwmon/hwmon*/in[123]_label")):  # later ones are shunts
        files = (label.with_name(f"{kind}{label.name[2]}_input") for kind in ("in", "curr"))
        yield label.read_text().strip(), _product(1e-6, *files)


def _pi5(system: Path) -> Sensor | None:
    def watts() -> float:
        readings = dict(re.findall(r"(\w+) \w+\(\d+\)=([\d.]+)", vcgencmd(system, "pmic_read_adc")))
        rails = [name[:-2] for name in readings if name.endswith("_A") and f"{name[:-2]}_V" in readings]
        if not rails:
            raise OSError("vcgencmd gave no rails")
        return sum(float(readings[f"{rail}_A"]) * float(readings[f"{rail}_V"]) for rail in rails)

    if board_of(system) != "pi5":
        return None
    remedy = "install vcgencmd, and add the device's user to the group video"
    return Sensor("pi5-pmic", "the PMIC's rails, without USB and HATs", watts, remedy, period_s=1)


def _rapl(system: Path) -> Sensor | None:
    names = sorted(system.glob("sys/class/powercap/intel-rapl/intel-rapl:*/name"))
    zones = [name.parent for name in names if name.read_text().startswith("package-")]
    last: Mapping[Path, float] = {}
    total_uj = 0.0

    def joules() -> float:
        nonlocal last, total_uj
        now = {zone: number_in(zone / "energy_uj") for zone in zones}
        total_uj += sum((now[zone] - last[zone]) % number_in(zone / "max_energy_range_uj") for zone in last)
        last = now
        return total_uj / 1e6

    # No service of ours opens it up, since fine readings of power can leak other programs' secrets.
    remedy = "at each boot, let the device's user and no other read energy_uj under /sys/class/powercap"
    return Sensor("rapl", "the CPU packages", joules, remedy, period_s=5, cumulative=True) if zones else None


def _product(scale: float, *files: Path) -> Watts:
    return lambda: scale * math.prod(map(number_in, files))


def _fail(error: OSError) -> float:
    raise error


@contextmanager
def polling(poll: Callable[[], None], period_s: float) -> Iterator[None]:
    """In a thread, for as long as the block lasts."""
    over = threading.Event()

    def repeat() -> None:
        while not over.wait(period_s):
            poll()

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()


class Gauge:
    def __init__(self, sensor: Sensor, clock: Callable[[], float] = time.monotonic) -> None:
        self.sensor, self._clock, self._lock = sensor, clock, threading.RLock()
        self.sound = True  # every reading of this spell of work succeeded
        self._joules, self._watts, self._read_at, self._warned = 0.0, 0.0, clock(), False

    def joules(self) -> float:
        """Power is taken to hold between readings, so that asking costs none."""
        with self._lock:
            if self.sensor.cumulative:
                self.poll()
                return self._joules
            return self._joules + self._watts * (self._clock() - self._read_at)

    def poll(self) -> None:
        with self._lock:
            try:
                reading = self.sensor.read()
            except (OSError, ValueError) as error:
                if not self._warned:
                    remedy = self.sensor.remedy
                    log.warning("Energy is modelled, since the sensor failed (%s): %s.", error, remedy)
                self.sound, self._warned = False, True
                return
            if self.sensor.cumulative:
                self._joules = reading
            else:
                self._hold(reading)

    @contextmanager
    def running(self) -> Iterator[None]:
        self.sound = True
        self.poll()
        try:
            with polling(self.poll, self.sensor.period_s):
                yield
        finally:
            self._hold(0.0)

    def _hold(self, watts: float) -> None:
        now = self._clock()
        self._joules += self._watts * (now - self._read_at)
        self._watts, self._read_at = watts, now
