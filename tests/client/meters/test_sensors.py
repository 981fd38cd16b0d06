"""Fake sysfs trees, laid out as the drivers document them."""

import os
import threading
from contextlib import closing
from pathlib import Path

import pytest
from helpers import plant

from fewfed.client.meters import health
from fewfed.client.meters.health import Health
from fewfed.client.meters.sensors import Gauge, find_sensor
from fewfed.client.settings import DeviceSettings, Limits
from fewfed.client.storage.store import Store
from fewfed.deploy.doctor.machine import _sensor_finding

DRIVERS, RAPL = "sys/bus/i2c/drivers", "sys/class/powercap/intel-rapl"
PMIC = """#!/bin/sh
[ "$1" = get_throttled ] && echo throttled=0x50005 && exit
echo '   3V3_SYS_A current(1)=0.5A
  VDD_CORE_A current(7)=4.0A
   3V3_SYS_V volt(9)=3.3V
  VDD_CORE_V volt(15)=0.9V
     EXT5V_V volt(24)=5.06V'
"""


def iio(chip, *rails):
    folder = f"{DRIVERS}/ina3221x/0-004{chip}/iio:device{chip}"
    names = {f"{folder}/rail_name_{at}": name for at, (name, _) in enumerate(rails)}
    return names | {f"{folder}/in_power{at}_input": f"{mw} mw" for at, (_, mw) in enumerate(rails)}


def hwmon(chip, *rails):
    folder = f"{DRIVERS}/ina3221/1-004{chip}/hwmon/hwmon{chip + 3}"
    files = {
        f"{folder}/in7_label": "Sum of shunt voltages",
        f"{folder}/in7_input": 9999,
        f"{folder}/curr4_input": 9999,
    }
    for at, (name, mv, ma) in enumerate(rails, 1):
        files |= {
            f"{folder}/in{at}_label": name,
            f"{folder}/in{at}_input": mv,
            f"{folder}/curr{at}_input": ma,
        }
    return files


PI5 = {"proc/device-tree/compatible": "raspberrypi,5-model-b\0brcm,bcm2712\0", "usr/bin/vcgencmd": PMIC}
TREES = {
    "tx2": (
        iio(0, ("VDD_SYS_GPU", 900), ("VDD_SYS_SOC", 700)) | iio(1, ("VDD_IN", 6000), ("VDD_SYS_CPU", 2000)),
        "ina3221",
        6,
    ),
    "orin nano": (
        hwmon(0, ("VDD_IN", 5000, 1400), ("VDD_CPU_GPU_CV", 5000, 300), ("VDD_SOC", 5000, 200)),
        "ina3221",
        7,
    ),
    "agx orin": (
        hwmon(0, ("VDD_GPU_SOC", 20000, 200), ("VDD_CPU_CV", 20000, 100), ("VIN_SYS_5V0", 5000, 600))
        | hwmon(1, ("NC", 1, 9000), ("VDDQ_VDD2_1V8AO", 5000, 100)),
        "ina3221",
        9,
    ),
    "pi5": (PI5, "pi5-pmic", 5.25),
    "pi4 with an ina219": (
        {
            "sys/class/hwmon/hwmon0/name": "cpu_thermal",
            "sys/class/hwmon/hwmon2/name": "ina219\n",
            "sys/class/hwmon/hwmon2/power1_input": 4_500_000,
            "sys/class/hwmon/hwmon2/shunt_resistor": 100_000,
        },
        "ina219",
        4.5,
    ),
    "pi5 with an ina226": (
        PI5
        | {
            "sys/class/hwmon/hwmon1/name": "ina226",
            "sys/class/hwmon/hwmon1/power1_input": 8_000_000,
            "sys/class/hwmon/hwmon1/shunt_resistor": 10_000,
        },
        "ina226",
        8,
    ),
}


@pytest.mark.parametrize(("files", "source", "watts"), TREES.values(), ids=TREES)
def test_ten_seconds_give_known_joules(tmp_path, files, source, watts):
    now = [0]
    gauge = Gauge(find_sensor(plant(tmp_path, files)), lambda: now[0])
    with gauge.running():
        now[0] = 10
    now[0] = 99  # idle time is not charged
    assert (gauge.sensor.source, gauge.joules()) == (source, pytest.approx(10 * watts, rel=0.02))


def test_power_is_integrated_as_it_changes(tmp_path):
    now, files = [0], TREES["pi4 with an ina219"][0]
    gauge = Gauge(find_sensor(plant(tmp_path, files)), lambda: now[0])
    for step in range(100):
        plant(tmp_path, {"sys/class/hwmon/hwmon2/power1_input": step * 100_000})
        gauge.poll()
        now[0] += 0.1
    assert gauge.joules() == pytest.approx(50, rel=0.02)


def test_rapl_sums_packages_across_a_wrap(tmp_path):
    def zones(*counts):
        for at, (name, count) in enumerate(zip(["package-0", "package-1", "psys"], counts, strict=True)):
            files = {"name": name, "energy_uj": count * 10**6, "max_energy_range_uj": 10**8}
            plant(tmp_path / RAPL / f"intel-rapl:{at}", files)

    zones(95, 10, 0)
    gauge = Gauge(find_sensor(tmp_path))
    before = gauge.joules()
    zones(5, 30, 77)
    assert gauge.joules() - before == pytest.approx(30)


def test_a_pi4_has_no_sensor(tmp_path):
    assert find_sensor(plant(tmp_path, PI5 | {"proc/device-tree/compatible": "brcm,bcm2711\0"})) is None


def test_health_skips_a_pmic_and_a_zone_that_is_offline(tmp_path):
    for at, (kind, reading) in enumerate([("CPU-therm", 61500), ("PMIC-Die", 100000), ("GPU-therm", "")]):
        plant(tmp_path / f"sys/class/thermal/thermal_zone{at}", {"type": kind, "temp": reading})
    assert Health.of(tmp_path) == Health(61.5, None)
    assert Health.of(plant(tmp_path, PI5)).throttling == ["under-voltage", "throttled"]


def test_a_zone_that_would_block_is_offline(tmp_path, monkeypatch):
    zone = (
        plant(tmp_path, {"sys/class/thermal/thermal_zone0/type": "cv0-thermal"})
        / "sys/class/thermal/thermal_zone0"
    )
    os.mkfifo(zone / "temp")
    with os.fdopen(os.open(zone / "temp", os.O_RDWR | os.O_NONBLOCK), "rb") as blocked:
        opened = Path.open
        monkeypatch.setattr(
            Path,
            "open",
            lambda path, *rest, **more: blocked if path.name == "temp" else opened(path, *rest, **more),
        )
        assert Health.of(tmp_path).celsius is None


def test_doctor_doubts_the_drivers_default_shunt_and_gives_each_sensor_its_own_remedy(tmp_path):
    chosen, default, none, rapl = (
        _sensor_finding(plant(tmp_path / str(at), files))
        for at, files in enumerate(
            [
                TREES["pi4 with an ina219"][0],
                TREES["pi5 with an ina226"][0],
                {},
                {f"{RAPL}/intel-rapl:0/name": "package-0"},
            ]
        )
    )
    assert (chosen.state, default.state) == ("ok", "note") and "0.1 ohm" in chosen.found
    assert "shunt_resistor" in default.remedy and "bind its driver" in none.remedy
    assert "energy_uj" in rapl.remedy and "service" not in rapl.remedy


@pytest.mark.parametrize(
    ("before", "during", "after", "rests"),
    [(0x10000, 0x10001, 0x10000, True), (0, 0, 0x10000, True), (0x10000, 0x10000, 0x10000, False)],
    ids=["a sag that is sampled", "a first sag between samples", "a sag long ago"],
)
def test_a_supply_that_sags_during_work_earns_a_rest(tmp_path, monkeypatch, before, during, after, rests):
    bits, sampled = [before], threading.Event()

    def vcgencmd(*_):
        if (now := bits[0]) == during and threading.current_thread() is not threading.main_thread():
            sampled.set()
        return f"throttled={now:#x}"

    def reason(**limits):
        return health.reason_to_rest(Health.of(tmp_path), Limits(**limits), store)

    monkeypatch.setattr(health, "vcgencmd", vcgencmd)
    monkeypatch.setattr(health, "_SAMPLE_S", 0.01)
    settings = DeviceSettings(name="a", folder=tmp_path, board="pi4", progress_file=tmp_path, identity="a")
    with closing(Store(tmp_path)) as store:
        with health.watching_supply(settings, store):
            bits[0] = during
            assert sampled.wait(60)
            bits[0] = after
        assert (reason() == "it is short of power") == rests and not reason(train_when_underpowered=True)
        assert Health.of(tmp_path).throttling == ["under-voltage earlier"]
        monkeypatch.setattr(health, "_REST_S", 0)
        assert not reason()
