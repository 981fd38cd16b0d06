"""A kit's own wheels and code under qemu, on Debian 12 for x86-64. It needs qemu-user-static."""

import shutil
import subprocess
import tarfile
from pathlib import Path

# Each board's processor, as qemu and as Linux name it. The others share the Pi 4's pins.
PROCESSORS = {"pi4": ("cortex-a72", "0xd08"), "tx2": ("cortex-a57", "0xd07")}
_PACKAGES = ["python3.11", "libstdc++6", "libgomp1"]
_CPUINFO = """processor\t: 0
Features\t: fp asimd evtstrm crc32 cpuid
CPU implementer\t: 0x41
CPU architecture: 8
CPU part\t: {}

"""


def unpack_debian(folder: Path, architecture: str, *apt_words: str) -> Path:
    """Packages for any architecture, into a folder, with apt's state beside it and no root."""
    if not (folder / "done").exists():
        for part in ("lists/partial", "archives/partial"):
            (folder / part).mkdir(parents=True, exist_ok=True)
        (folder / "status").touch()
        options = {
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "Debug::NoLocking": 1,
        }
        options |= {
            "Dir::State::lists": folder / "lists",
            "Dir::State::status": folder / "status",
            "Dir::Cache": folder,
        }
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in options.items())]
        subprocess.run([*apt, "update"], check=False)  # a source may lack the architecture
        subprocess.run([*apt, *apt_words], check=True, cwd=folder / "archives")
        for package in folder.glob("archives/*.deb"):
            subprocess.run(["dpkg", "-x", package, folder / "root"], check=True)
        (folder / "done").touch()
    return folder / "root"


def install(archive: Path, folder: Path) -> Path:
    """An offline kit's folder, with its wheels unpacked in `site`."""
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
    for wheel in (kit := folder / "fewfed-kit").glob("wheels/*.whl"):
        shutil.unpack_archive(wheel, kit / "site", "zip")
    return kit


def python_on(board: str, kit: Path, out: Path) -> list[str]:
    """The command of an aarch64 Python that has only what `install` unpacked."""
    root = unpack_debian(
        out / "arm64", "arm64", "install", "-y", "--download-only", "--no-install-recommends", *_PACKAGES
    )
    processor, part = PROCESSORS[board]
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text(_CPUINFO.format(part))  # ONNX Runtime crashes on the host's
    variables = [f"PYTHONPATH={kit / 'code'}:{kit / 'site'}", f"PYTHONHOME={root / 'usr'}", f"HOME={kit}"]
    qemu = ["qemu-aarch64-static", "-cpu", processor, "-L", str(root)]
    return ["env", *variables, *qemu, str(root / "usr/bin/python3.11")]
